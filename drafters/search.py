"""The beam search in which a drafter proposes candidates for a tree."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drafthead.kernels import ops
from drafthead.kernels.structs import Candidates, Gathered, History, Noise

State = tuple[Tensor, ...]  # each [B, N, ...]: callers reorder the node axis, and know no more
Embed = Callable[[Tensor], Tensor]  # the base model's embeddings of token ids
# From vectors [B, N, E], k, noise, a depth, and whether the vectors are logits already:
# log-probabilities and tokens, each [B, N, k]
TopTokens = Callable[[Tensor, int, Noise | None, int, bool], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Roots:
    """Where drafts start: one root per sequence in decoding, and many in training and replay."""

    tokens: Tensor  # [B, R]
    state: State = ()  # [B, R, ...]: what `begin` gave at the positions before the roots
    context: Any = None
    noise: Noise | None = None  # positions [B, R]: those of the roots' children
    history: History | None = None  # for lookup


def reorder(state: State, nodes: Tensor) -> State:
    """The states of the nodes [B, M]."""
    return ops.gather_nodes(state, nodes) if state else state


def new_pool(roots: Roots, size: int) -> Candidates:
    """[B * R, size], of which only the roots mean anything yet."""
    tokens = roots.tokens.reshape(-1, 1).expand(-1, size).contiguous()
    return Candidates(
        tokens, torch.zeros_like(tokens), torch.zeros_like(tokens, dtype=torch.float32)
    )


class BeamSearch:
    """At each depth, each of a root's `width` best nodes, its frontier, gets `k` children.

    Every child goes into the pool, from which a tree builder selects. `depth`, `k`, `tokens` and
    the methods are public.
    """

    def __init__(
        self, roots: Roots, top_tokens: TopTokens, width: int, k: int, depth: int, spare: int = 0
    ) -> None:
        self.depth, self.k = depth, k
        self.tokens = roots.tokens  # [B, R * W]: the frontier's, root by root
        self.extended = 0  # depths so far
        self._roots, self._top_tokens, self._width = roots, top_tokens, width
        self._widths = [1]  # W at each depth
        for d in range(depth):
            self._widths.append(min(width, self._widths[d] * self._children(d)))
        self.pool = new_pool(roots, self._size_after(depth) + spare)
        self.frontier = self._origins = self.pool.parents[:, :1]
        # The parts of the state that are still the same for all of a root's nodes
        self._shared: list[Tensor | None] = list(roots.state)

    def _children(self, depth: int) -> int:
        """Of each frontier node at that depth."""
        return self.k

    def _size_after(self, depths: int) -> int:
        """The candidates that so many depths give, with the root."""
        return 1 + sum(self._widths[d] * self._children(d) for d in range(depths))

    def goes_on(self, *held: object) -> bool:
        """Not public: a head that `can_stop_early` asks before each depth, giving its tensors."""
        return True

    def top_tokens(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The best children by `output(depth)`: log-probabilities and tokens, each [B, N, k].

        `vectors` [B, N, E] has one for each frontier node, or one for each root.
        """
        k, noise = self._children(self.extended), self.noise(vectors.shape[1])
        return self._top_tokens(vectors, k, noise, self.extended, False)

    def top_logits(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Not public: the same for the k best of logits [B, N, V]."""
        return self._top_tokens(logits, k, self.noise(logits.shape[1]), self.extended, True)

    def noise(self, nodes: int) -> Noise | None:
        """Not public: the sampling noise for the children of N `nodes`."""
        if (noise := self._roots.noise) is None:
            return None
        per_root = nodes // noise.positions.shape[1]
        positions = noise.positions[..., None].expand(-1, -1, per_root) + self.extended
        return noise._replace(positions=positions.flatten(1))

    def extend(self, log_probs: Tensor, tokens: Tensor) -> None:
        """Give the frontier these children [B, N, k], and make the best the next frontier.

        With one set of children for each root, all of that root's nodes get them.
        """
        trees, width = len(self.frontier), self._widths[self.extended]
        start, k = self._size_after(self.extended), self._children(self.extended)
        log_probs, tokens = (
            x.reshape(trees, -1, k).expand(-1, width, -1).contiguous()
            for x in (log_probs.float(), tokens)
        )
        self.frontier, self._origins, tokens = ops.grow_tree(
            self.pool, start, self.frontier, log_probs, tokens, self._width
        )
        self.tokens = tokens.view(len(self.tokens), -1)
        self.extended += 1

    @property
    def takes_blocks(self) -> bool:
        """Not public: whether `extend_block` serves. A subclass's `extend` must see each depth."""
        return type(self).extend is BeamSearch.extend

    def extend_block(
        self, log_probs: Tensor, tokens: Tensor, next_rows: Tensor | None = None
    ) -> None:
        """Not public: the whole search at once, over `grow_block`'s tables [B, R, depth, M, k]."""
        rows = None if next_rows is None else next_rows.flatten(0, 1)
        tables = log_probs.flatten(0, 1), tokens.flatten(0, 1), rows
        self.frontier, self.extended = ops.grow_block(self.pool, *tables, self._width), self.depth

    def reorder(self, state: State) -> State:
        """After `extend`: give each frontier node its parent's `state` [B, R * W, ...]."""
        shared = self._is_shared(state)
        same_width = self._widths[self.extended] == self._widths[self.extended - 1]
        moving = [i for i in range(len(state)) if not (shared[i] and same_width)]
        moved = dict(zip(moving, self._gather([state[i] for i in moving]), strict=True))
        state = tuple(moved.get(i, part) for i, part in enumerate(state))
        self._shared = [part if shared[i] else None for i, part in enumerate(state)]
        return state

    def reorder_lazily(self, state: State) -> tuple[Tensor | Gathered, ...]:
        """Not public: `reorder` for one root a sequence, with no launch if the width stays."""
        if self._widths[self.extended] != self._widths[self.extended - 1]:
            return self.reorder(state)
        parts = zip(state, self._is_shared(state), strict=True)
        return tuple(part if shared else Gathered(part, self._origins) for part, shared in parts)

    def _is_shared(self, state: State) -> list[bool]:
        return [i < len(self._shared) and part is self._shared[i] for i, part in enumerate(state)]

    def _gather(self, parts: list[Tensor]) -> list[Tensor]:
        trees = len(self._origins)
        by_tree = tuple(x.reshape(trees, len(x) * x.shape[1] // trees, *x.shape[2:]) for x in parts)
        return [
            moved.view(*self.tokens.shape, *x.shape[2:])
            for x, moved in zip(parts, reorder(by_tree, self._origins), strict=True)
        ]
