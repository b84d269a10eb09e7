"""Growing candidates depth by depth, and choosing a tree among them."""

import math

import torch
from torch import Tensor

from drafthead.kernels.structs import Candidates, KVSpan, Tree


def _best_first(scores: Tensor) -> Tensor:
    """Indices by falling score. Ties keep their order, so a parent precedes its child."""
    return scores.nan_to_num(-math.inf, neginf=-math.inf).argsort(descending=True, stable=True)


def grow_tree(
    pool: Candidates, start: int, frontier: Tensor, log_probs: Tensor, tokens: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Write the children [B, W, k] of `frontier` [B, W] into `pool`, from index `start` on.

    Returns for the `width` best of them: their indices in the pool, the place in `frontier` of
    their parents, and their tokens.
    """
    k = tokens.shape[-1]
    scores = (pool.scores.gather(1, frontier)[..., None] + log_probs).flatten(1)
    children = slice(start, start + scores.shape[1])
    pool.scores[:, children] = scores
    pool.tokens[:, children] = tokens.flatten(1)
    pool.parents[:, children] = frontier[..., None].expand_as(tokens).flatten(1)
    best = _best_first(scores)[:, :width]
    return start + best, best // k, tokens.flatten(1).gather(1, best)


def select_tree(pool: Candidates, nodes: int, max_depth: int) -> Tree:
    """The `nodes` best candidates. No child scores above its parent, so they form a tree."""
    order = _best_first(pool.scores)
    node_of_candidate, kept = order.argsort(), order[:, :nodes]
    scores = pool.scores.gather(1, kept)
    valid = scores > -math.inf
    parents = node_of_candidate.gather(1, pool.parents.gather(1, kept)) * valid
    mask = torch.eye(nodes, dtype=torch.bool, device=kept.device).expand(len(kept), -1, -1)
    for _ in range(max_depth):  # a fixed count, so that a CUDA graph can capture it
        mask = mask | mask.take_along_dim(parents[..., None], dim=1)
    draft_probs = torch.where(valid, (scores - scores.gather(1, parents)).exp(), 0)
    return Tree(pool.tokens.gather(1, kept), parents, mask.sum(-1) - 1, valid, mask, draft_probs)


def tree_kv_span(mask: Tensor, lengths: Tensor, window: int) -> KVSpan:
    """What the nodes of a tree see, which lies in the cache from slot `lengths` on.

    The last `window` positions of each node's text are listed, in their order. No node is deeper
    than that, so all earlier positions are in their own slots.
    """
    order = mask.cumsum(-1) * mask  # [B, N, N]: an ancestor's depth + 1
    depths = order.amax(-1, keepdim=True) - window + torch.arange(window, device=mask.device)
    nodes = (order[:, :, None] == depths[..., None] + 1).byte().argmax(-1)
    recent = lengths[:, None, None] + torch.where(depths > 0, nodes, depths)
    return KVSpan((lengths[:, None] + depths[..., 0]).clamp(min=0), recent=recent.int())
