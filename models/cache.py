"""The static cache of a batch, and the cache slots that each token of a pass attends to."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels import ops
from drafthead.kernels.modes import INVARIANT
from drafthead.kernels.structs import KVSpan

MAX_DEPTH = 32  # of a tree


class MixerState(ABC):
    """What all layers with one kind of token mixer carry from pass to pass, for a batch.

    `KVCache` describes the methods, and calls each on all of its states. A prefill chunk and a
    committed path may both end in padding, which `KVCache.lengths` then does not count.
    """

    is_recurrent = False  # it sums up its tokens, so none can be taken back

    @abstractmethod
    def layer(self, index: int) -> Any:
        """A view of one layer's part, for its mixer."""

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def commit(self, lengths: Tensor, path: Tensor) -> None: ...

    def settle(self, lengths: Tensor) -> None:
        """Only a recurrent state has to wait for `lengths` to finish a commit."""
        return

    @abstractmethod
    def load(self, batch_slots: Tensor, other: Self) -> None: ...

    @abstractmethod
    def prefix(self, batch_slot: int, length: int) -> "MixerState": ...

    @abstractmethod
    def clear(self) -> None: ...


@dataclass(frozen=True)
class KVState(MixerState):
    """The state of attention layers. A tree's nodes take the slots from `lengths` on."""

    data: Tensor  # [layers, 2, B, KV heads, S, D]: keys, then values

    @classmethod
    def empty(
        cls, layers: int, heads: int, size: int, batch: int, slots: int, like: Tensor
    ) -> "KVState":
        # Zeros, because a masked slot is still multiplied by a weight of 0, and 0 * NaN is NaN.
        return cls(like.new_zeros(layers, 2, batch, heads, slots, size))

    def layer(self, index: int) -> Tensor:
        return self.data[index % len(self.data)]  # all layers share a scratch cache's only one

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def commit(self, lengths: Tensor, path: Tensor) -> None:
        if path.shape[1] > 1:  # the root is in its slot already
            ops.commit_kv(self.data, lengths, path)

    def load(self, batch_slots: Tensor, other: "KVState") -> None:
        slots = min(other.data.shape[4], self.data.shape[4])
        source = other.data[..., :slots, :].expand(-1, -1, len(batch_slots), -1, -1, -1)
        self.data[..., :slots, :].index_copy_(2, batch_slots, source)
        if self.data.dtype == torch.float16:  # the slot's previous sequence may have overflowed
            self.data[..., slots:, :].index_fill_(2, batch_slots, 0)

    def prefix(self, batch_slot: int, length: int) -> "KVState":
        return KVState(self.data[:, :, batch_slot, None, :, :length].clone())

    def clear(self) -> None:
        self.data.zero_()


@dataclass(frozen=True)
class KVCache:
    """A forward pass continues each sequence after `lengths` tokens. The caller advances them.

    Every method but `prefix` works in place, so a CUDA graph can hold the cache.
    """

    states: tuple[MixerState, ...]  # one for each kind of mixer
    lengths: Tensor  # [B]
    # [B]: the most that `lengths` will be after the next prefill chunk. With None, it counts whole.
    ends: Tensor | None = None

    @classmethod
    def empty(
        cls, layers: int, heads: int, size: int, batch: int, slots: int, like: Tensor
    ) -> "KVCache":
        """A cache for attention layers alone."""
        state = KVState.empty(layers, heads, size, batch, slots, like)
        return cls((state,), like.new_zeros(batch, dtype=torch.int64))

    @property
    def data(self) -> Tensor:
        """The attention layers' keys and values, [layers, 2, B, KV heads, S, D]."""
        return next(state.data for state in self.states if isinstance(state, KVState))

    @property
    def nbytes(self) -> int:
        return sum(state.nbytes for state in self.states)

    @property
    def is_recurrent(self) -> bool:
        """If so, `lengths` can never go back, and a `prefix` must be a whole sequence."""
        return any(state.is_recurrent for state in self.states)

    def next_slots(self, count: int) -> Tensor:
        """[B, count]: the cache slots that the next forward pass writes."""
        return self.lengths[:, None] + torch.arange(count, device=self.lengths.device)

    def commit(self, path: Tensor) -> None:
        """Make the last tree's accepted nodes `path` [B, P] the tokens that follow `lengths`."""
        for state in self.states:
            state.commit(self.lengths, path)

    def settle(self) -> None:
        """Finish a `commit`, once `lengths` has advanced over as much of the path as counts."""
        for state in self.states:
            state.settle(self.lengths)

    def load(self, batch_slots: Tensor, other: "KVCache") -> None:
        """Copy the sequences of another cache into `batch_slots`, as far as they fit.

        A lone sequence of keys and values is broadcast to them all.
        """
        for state, source in zip(self.states, other.states, strict=True):
            state.load(batch_slots, source)
        self.lengths.index_copy_(0, batch_slots, other.lengths.expand(len(batch_slots)))

    def prefix(self, batch_slot: int, length: int) -> "KVCache":
        """A new cache that holds a copy of one sequence's first `length` tokens."""
        states = tuple(state.prefix(batch_slot, length) for state in self.states)
        return KVCache(states, self.lengths.new_full((1,), length))

    def clear(self) -> None:
        for state in self.states:
            state.clear()
        self.lengths.zero_()


def pass_span(
    positions: Tensor, cache: KVCache | None, tree_mask: Tensor | None, max_depth: int
) -> KVSpan:
    """For packed sequences, a prefill chunk or a tree, as `BaseModel.forward` tells them apart."""
    if cache is None:
        return KVSpan.causal(positions)
    if tree_mask is None:
        return chunk_span(positions)
    return tree_span(tree_mask, cache.lengths, max_depth)


def tree_span(tree_mask: Tensor, lengths: Tensor, max_depth: int) -> KVSpan:
    """Each node of a tree [B, N, N] attends to `lengths` cached tokens and to its own path."""
    if INVARIANT:  # the same reduction order for every tree, plain decoding's single node included
        return ops.tree_kv_span(tree_mask, lengths, MAX_DEPTH)
    if tree_mask.shape[1] == 1:
        return KVSpan(lengths[:, None] + 1)
    span = ops.tree_kv_span(tree_mask, lengths, max(1 << (max_depth - 1).bit_length(), 8))
    return span._replace(tree_mask=tree_mask)


def chunk_span(slots: Tensor) -> KVSpan:
    """Each token of a prefill chunk, written to `slots` [B, T], attends to all up to its own."""
    if not INVARIANT:
        return KVSpan(slots + 1)
    # What `tree_span` gives a decode step at that slot, so that the reduction order is the same
    recent = slots[..., None] + torch.arange(1 - MAX_DEPTH, 1, device=slots.device)
    return KVSpan(recent[..., 0].clamp(min=0), recent=recent.int())


def sliding_span(span: KVSpan, window: int, positions: Tensor) -> KVSpan:
    """`span`, cut to each token's last `window` positions, its own among them."""
    end, first, recent, _ = span
    own_end = end if recent is None else positions + 1 if first is None else first + positions + 1
    start = own_end - window
    start = start.clamp(min=0) if first is None else start.maximum(first)
    if recent is not None and window < recent.shape[2]:
        recent = F.pad(recent[..., -window:], (recent.shape[2] - window, 0), value=-1)
    return KVSpan(end, start.minimum(end), recent)
