"""A block drafter's candidates, all depths at once: rescoring them, and the beam search over them.

A depth has a table with M rows of k children. The previous token decides which row applies.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.structs import Candidates
from drafthead.kernels.twins.drafting.tree import argsort_descending, grow_tree


def add_gains(log_probs: Tensor, gains: Tensor) -> Tensor:
    """The tokens [..., K] share out anew the probability that they had together."""
    total = log_probs.logsumexp(-1, keepdim=True).clamp(max=0)
    return (log_probs + gains).log_softmax(-1) + total


def rerank_tokens(
    log_probs: Tensor,
    tokens: Tensor,
    queries: Tensor,
    keys: Tensor,
    rows: Tensor,
    scales: Tensor,
    k: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """For each of the `queries` [..., M, E], the k best of the candidates [..., C].

    The first K candidates have `rows` [..., K] in `keys` [V, E], and their logits gain
    `scales` [...] times the dot product of query and key. Returns log-probabilities, tokens, and
    indices among the candidates, each [..., M, k].
    """
    gains = (queries @ F.embedding(rows, keys).to(queries.dtype).mT).float()
    log_probs, tokens = (x[..., None, :].expand(*gains.shape[:-1], -1) for x in (log_probs, tokens))
    rescored, others = log_probs.tensor_split([rows.shape[-1]], dim=-1)
    log_probs = torch.cat([add_gains(rescored, gains * scales[..., None, None]), others], dim=-1)
    best = argsort_descending(log_probs)[..., :k]
    return log_probs.gather(-1, best), tokens.gather(-1, best), best


def grow_block(
    pool: Candidates, log_probs: Tensor, tokens: Tensor, next_rows: Tensor | None, width: int
) -> Tensor:
    """`grow_tree` from the root, for each depth of the tables [B, depth, M, k].

    `next_rows` gives each child's row in the next depth's table. The root's is 0, and without
    `next_rows` every node's is. Returns the `width` best of the last depth.
    """
    frontier = rows = torch.zeros_like(pool.parents[:, :1])
    start = 1
    for depth in range(tokens.shape[1]):
        index = rows[..., None].expand(-1, -1, tokens.shape[3])
        children = [table[:, depth].gather(1, index) for table in (log_probs, tokens)]
        frontier, _, _ = grow_tree(pool, start, frontier, children[0], children[1], width)
        below = (
            torch.zeros_like(index) if next_rows is None else next_rows[:, depth].gather(1, index)
        )
        rows, start = below.flatten(1).gather(1, frontier - start), start + index[0].numel()
    return frontier
