"""Drafting a tree: expand the best nodes depth by depth, then choose among the candidates."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from drafthead.drafters.base import Drafter, State, reorder
from drafthead.errors import InputError, require_count
from drafthead.kernels import ops
from drafthead.kernels.linear import linear
from drafthead.kernels.structs import Candidates, Noise, Tree

log = logging.getLogger(__name__)

MAX_NODES, MAX_WIDTH, MAX_DEPTH = 1024, 64, 32


@dataclass(frozen=True)
class Roots:
    """Where trees start. Decoding has one root for each row; replay has one for each position."""

    tokens: Tensor  # [B, R]
    state: State  # [B, R, ...]: the drafter's, at the positions that produced the roots
    context: Any
    noise: Noise | None = None  # positions [B, R]: those of the roots' children


def expand(
    head: Drafter, embed: Callable[[Tensor], Tensor], roots: Roots, width: int, depth: int
) -> tuple[Candidates, Tensor]:
    """Give `width` children to each of the `width` best nodes of every depth.

    Returns all that were seen, [B * R, C], and the indices of the best at the last depth.
    """
    batch, trees = len(roots.tokens), roots.tokens.numel()
    k = min(width, head.vocab_size)
    widths = [min(width, k**d) for d in range(depth + 1)]
    blank = roots.tokens.new_zeros(trees, 1 + k * sum(widths[:-1]))
    pool = Candidates(blank, torch.zeros_like(blank), torch.zeros_like(blank, dtype=torch.float32))
    pool.tokens[:, 0] = roots.tokens.flatten()
    frontier, tokens, state, start = pool.parents[:, :1].clone(), roots.tokens, roots.state, 1
    for d in range(depth):
        state, vectors = head.step(state, embed(tokens.view(batch, -1)), d, roots.context)
        noise = roots.noise
        if noise is not None:  # the base model's own noise: the likelier the two are to agree
            positions = (noise.positions + d)[..., None].expand(-1, -1, widths[d])
            noise = noise._replace(positions=positions.flatten(1))
        best = ops.top_tokens(linear(vectors, head.output(d)), k, noise, head.token_ids)
        log_probs, children = (x.view(trees, widths[d], k) for x in best)
        frontier, origins, tokens = ops.grow(pool, start, frontier, log_probs, children, width)
        start += widths[d] * k
        if d + 1 < depth:
            by_tree = tuple(part.reshape(trees, -1, *part.shape[2:]) for part in state)
            state = tuple(p.view(batch, -1, *p.shape[2:]) for p in reorder(by_tree, origins))
    return pool, frontier


class TreeBuilder(ABC):
    kind: ClassVar[str]
    nodes: int  # the most that a tree holds, with its root
    width: int
    depth: int  # the most drafted tokens on a path

    def __post_init__(self) -> None:
        require_count("tree.width", self.width, most=MAX_WIDTH)
        require_count("tree.depth", self.depth, most=MAX_DEPTH)
        require_count("tree.nodes", self.nodes, most=MAX_NODES)

    @abstractmethod
    def build(self, head: Drafter, embed: Callable[[Tensor], Tensor], roots: Roots) -> Tree: ...

    def fitted_to(self, head: Drafter) -> "TreeBuilder":
        """This tree, cut with a message to what the head can draft."""
        depth = min(self.depth, head.max_depth or MAX_DEPTH)
        width = min(self.width, head.vocab_size)
        if depth < self.depth:
            log.warning("The head drafts %d tokens at most, so tree.depth is cut to that.", depth)
        if width < self.width:
            log.warning("The head knows %d tokens, so tree.width is cut to that.", width)
        return replace(self, width=width, depth=depth)  # type: ignore[type-var]

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "nodes": self.nodes, "width": self.width, "depth": self.depth}


@dataclass(frozen=True)
class BestFirst(TreeBuilder):
    """The `nodes` most probable of all the candidates."""

    kind = "best_first"
    nodes: int
    width: int
    depth: int

    def build(self, head: Drafter, embed: Callable[[Tensor], Tensor], roots: Roots) -> Tree:
        most = max(self.nodes - 1, 1)  # what lies deeper or wider could not be among the best
        pool, _ = expand(head, embed, roots, min(self.width, most), min(self.depth, most))
        return ops.select_tree(pool, min(self.nodes, pool.scores.shape[1]), self.depth)


@dataclass(frozen=True)
class Beam(TreeBuilder):
    """The paper's beam search: the `width` best paths of `depth` tokens, prefixes merged."""

    kind = "beam"
    width: int
    depth: int

    @property
    def nodes(self) -> int:  # type: ignore[override]
        return 1 + self.width * self.depth

    def build(self, head: Drafter, embed: Callable[[Tensor], Tensor], roots: Roots) -> Tree:
        pool, ends = expand(head, embed, roots, self.width, self.depth)
        beams = [ends]
        for _ in range(self.depth):
            beams.append(pool.parents.gather(1, beams[-1]))
        kept = torch.cat(beams, dim=1)
        scores = torch.full_like(pool.scores, -math.inf).scatter(
            1, kept, pool.scores.gather(1, kept)
        )
        return ops.select_tree(pool._replace(scores=scores), self.nodes, self.depth)


def root_only(tokens: Tensor) -> Tree:
    """Plain decoding's tree, for roots [B, 1]."""
    zeros, ones = torch.zeros_like(tokens), torch.ones_like(tokens, dtype=torch.bool)
    return Tree(tokens, zeros, zeros, ones, ones[..., None])


def make_tree(settings: Mapping[str, Any] | None, device: torch.device) -> TreeBuilder:
    """From settings such as `{"kind": "beam", "width": 4}`. What is absent or None is a default."""
    if not isinstance(settings, Mapping | None):
        raise InputError(f'tree must be a mapping such as {{"nodes": 64}}, not {settings!r}.')
    given = {key: value for key, value in (settings or {}).items() if value is not None}
    kind = given.pop("kind", BestFirst.kind)
    keys = {BestFirst.kind: {"nodes", "width", "depth"}, Beam.kind: {"width", "depth"}}
    if kind not in keys:
        raise InputError(f"The tree kind must be {' or '.join(keys)}, not {kind!r}.")
    if unknown := given.keys() - keys[kind]:
        raise InputError(
            f"A {kind} tree has no setting {min(unknown)!r}, only {', '.join(sorted(keys[kind]))}."
        )
    if kind == Beam.kind:
        return Beam(**{"width": 4, "depth": 4} | given)
    nodes = given.setdefault("nodes", 64 if device.type == "cuda" else 16)
    require_count("tree.nodes", nodes, most=MAX_NODES)
    width, depth = (4, 2) if nodes <= 8 else (6, 4) if nodes <= 16 else (10, 6)
    return BestFirst(**{"width": width, "depth": depth} | given)
