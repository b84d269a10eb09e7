"""Growing candidates depth by depth, and selecting the draft tree from them."""

import math

import torch
from torch import Tensor

from drafthead.kernels.structs import Candidates, KVSpan, Tree


def argsort_descending(scores: Tensor) -> Tensor:
    """A stable sort with NaN last, so a parent precedes a child that ties with it."""
    return scores.nan_to_num(-math.inf, neginf=-math.inf).argsort(descending=True, stable=True)


def grow_tree(
    pool: Candidates, start: int, frontier: Tensor, log_probs: Tensor, tokens: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Write the children [B, W, k] of `frontier` [B, W] into `pool`, from index `start` on.

    Returns for the `width` best of them: their indices in the pool, their parents' indices in
    `frontier`, and their tokens.
    """
    k = tokens.shape[-1]
    scores = (pool.scores.gather(1, frontier)[..., None] + log_probs).flatten(1)
    children = slice(start, start + scores.shape[1])
    pool.scores[:, children] = scores
    pool.tokens[:, children] = tokens.flatten(1)
    pool.parents[:, children] = frontier[..., None].expand_as(tokens).flatten(1)
    best = argsort_descending(scores)[:, :width]
    return start + best, best // k, tokens.flatten(1).gather(1, best)


def stop_unsure(
    pool: Candidates, start: int, end: int, frontier: Tensor, min_confidence: float
) -> tuple[Tensor, Tensor]:
    """End the search of each tree whose `frontier` [B, W] has less than that probability in all.

    The candidates from `start` to `end`, which are not grown yet, are excluded, and become their
    own parents. A stopped tree gets the last of them as its frontier, so whatever is grown from it
    is excluded too. Returns the frontiers, and which trees [B] go on.
    """
    is_sure = pool.scores.gather(1, frontier).exp().sum(1) >= min_confidence
    pool.scores[:, start:end] = -math.inf
    pool.parents[:, start:end] = torch.arange(start, end, device=frontier.device)
    return frontier.where(is_sure[:, None], end - 1), is_sure


def select_tree(pool: Candidates, nodes: int, max_depth: int) -> Tree:
    """The `nodes` best candidates. No child scores above its parent, so they form a tree."""
    order = argsort_descending(pool.scores)
    node_of_candidate, selected = order.argsort(), order[:, :nodes]
    scores = pool.scores.gather(1, selected)
    valid = scores > -math.inf
    parents = node_of_candidate.gather(1, pool.parents.gather(1, selected)) * valid
    mask = torch.eye(nodes, dtype=torch.bool, device=selected.device).expand(len(selected), -1, -1)
    for _ in range(max_depth):  # a fixed count, so that a CUDA graph can capture it
        mask = mask | mask.take_along_dim(parents[..., None], dim=1)
    draft_probs = torch.where(valid, (scores - scores.gather(1, parents)).exp(), 0)
    tokens, depths = pool.tokens.gather(1, selected), mask.sum(-1) - 1
    return Tree(tokens, parents, depths, valid, mask, draft_probs)


def tree_kv_span(mask: Tensor, lengths: Tensor, num_recent: int) -> KVSpan:
    """The attention span of each node of a tree that is in the cache from slot `lengths` on.

    `recent` lists the slots of the last `num_recent` positions of a node's sequence, in order. No
    node is deeper than that, so every earlier position is in the slot of its own index.
    """
    order = mask.cumsum(-1) * mask  # [B, N, N]: an ancestor's depth + 1
    depths = order.amax(-1, keepdim=True) + torch.arange(-num_recent, 0, device=mask.device)
    nodes = (order[:, :, None] == depths[..., None] + 1).byte().argmax(-1)
    recent = lengths[:, None, None] + torch.where(depths > 0, nodes, depths)
    return KVSpan((lengths[:, None] + depths[..., 0]).clamp(min=0), recent=recent.int())
