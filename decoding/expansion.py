"""Asking a head, and the text itself, for candidates."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drafthead.drafters.base import Drafter, State, reorder
from drafthead.kernels import ops
from drafthead.kernels.structs import Calibration, Candidates, History, Noise

Embed = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Roots:
    """Where trees start. Decoding has one root for each row; replay has one for each position."""

    tokens: Tensor  # [B, R]
    state: State = ()  # [B, R, ...]: the head's, at the positions that produced the roots
    context: Any = None
    noise: Noise | None = None  # positions [B, R]: those of the roots' children
    history: History | None = None  # for lookup


def new_pool(roots: Roots, size: int) -> Candidates:
    """[B * R, size], of which only the roots mean anything yet."""
    tokens = roots.tokens.reshape(-1, 1).expand(-1, size).contiguous()
    return Candidates(
        tokens, torch.zeros_like(tokens), torch.zeros_like(tokens, dtype=torch.float32)
    )


def expand(
    head: Drafter, embed: Embed, roots: Roots, width: int, depth: int, spare: int = 0
) -> tuple[Candidates, Tensor]:
    """Give `width` children to each of the `width` best nodes of every depth.

    Returns all that were seen, with `spare` places after them, and the best of the last depth.
    """
    batch, trees = len(roots.tokens), roots.tokens.numel()
    k = min(width, head.vocab_size)
    widths = [min(width, k**d) for d in range(depth)]
    pool = new_pool(roots, 1 + k * sum(widths) + spare)
    frontier, tokens, state, start = pool.parents[:, :1], roots.tokens, roots.state, 1
    same_in_tree = [True] * len(state)  # parts that no step has changed need no reordering
    for d in range(depth):
        new_state, vectors = head.step(state, embed(tokens.view(batch, -1)), d, roots.context)
        best = best_children(head, vectors, k, roots.noise, d, widths[d])
        log_probs, children = (x.view(trees, widths[d], k) for x in best)
        frontier, origins, tokens = ops.grow_tree(pool, start, frontier, log_probs, children, width)
        start += widths[d] * k
        if d + 1 == depth:
            break
        same_in_tree = [
            i < len(state) and same_in_tree[i] and part is state[i]
            for i, part in enumerate(new_state)
        ]
        stay = [same and widths[d + 1] == widths[d] for same in same_in_tree]
        moved = iter(_follow([x for x, s in zip(new_state, stay, strict=True) if not s], origins))
        state = tuple(x if s else next(moved) for x, s in zip(new_state, stay, strict=True))
    return pool, frontier


def _follow(parts: list[Tensor], origins: Tensor) -> list[Tensor]:
    """Parts of a state, [B, R * W, ...], for the nodes `origins` [B * R, W'] of each tree."""
    trees = len(origins)
    by_tree = tuple(x.reshape(trees, len(x) * x.shape[1] // trees, *x.shape[2:]) for x in parts)
    return [
        moved.view(len(x), origins.numel() // len(x), *x.shape[2:])
        for x, moved in zip(parts, reorder(by_tree, origins), strict=True)
    ]


def best_children(
    head: Drafter, vectors: Tensor, k: int, noise: Noise | None, depth: int, width: int
) -> tuple[Tensor, Tensor]:
    """Log-probabilities and tokens [B, R * width, k]. With the base model's noise, more agree."""
    sharpness, output = Calibration(**vars(head.confidence(depth))), head.drafting_output(depth)
    if noise is not None:
        positions = (noise.positions[..., None].expand(-1, -1, width) + depth).flatten(1)
        noise = noise._replace(positions=positions)
    return ops.top_tokens(vectors, k, noise, head.token_ids, sharpness, output, head.frozen_bias)
