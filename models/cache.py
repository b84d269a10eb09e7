"""The static KV cache."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels import ops
from drafthead.kernels.modes import INVARIANT
from drafthead.kernels.structs import KVSpan

MAX_DEPTH = 32  # of a tree


@dataclass(frozen=True)
class KVCache:
    """A pass writes its nodes after the `lengths` verified slots; the caller moves `lengths` on."""

    data: Tensor  # [layers, 2, B, KV heads, S, D]: keys, then values
    lengths: Tensor  # [B]

    @classmethod
    def empty(
        cls, layers: int, heads: int, size: int, batch: int, slots: int, like: Tensor
    ) -> "KVCache":
        # Zeros, because an unseen slot still meets a weight of 0, and 0 * NaN is NaN.
        data = like.new_zeros(layers, 2, batch, heads, slots, size)
        return cls(data, like.new_zeros(batch, dtype=torch.int64))

    def visible(self, tree_mask: Tensor, max_depth: int) -> KVSpan:
        """The slots that each node of a tree [B, N, N] sees, once the pass has written them."""
        if INVARIANT:  # every tree, even plain decoding's, lists as many recent positions
            return ops.tree_kv_span(tree_mask, self.lengths, MAX_DEPTH)
        if tree_mask.shape[1] == 1:
            return KVSpan(self.lengths[:, None] + 1)
        return ops.tree_kv_span(tree_mask, self.lengths, max(1 << (max_depth - 1).bit_length(), 8))

    def next_slots(self, nodes: int) -> Tensor:
        """[B, N]: where a pass writes."""
        return self.lengths[:, None] + torch.arange(nodes, device=self.lengths.device)

    def commit(self, path: Tensor) -> None:
        """Move the nodes `path` [B, P] of the last pass to the slots after the verified ones."""
        if path.shape[1] > 1:
            ops.commit_kv(self.data, self.lengths, path)

    def load(self, rows: Tensor, other: "KVCache") -> None:
        """Put the rows of another cache in the places `rows`, as far as they fit."""
        slots = min(other.data.shape[4], self.data.shape[4])
        self.data[..., :slots, :].index_copy_(2, rows, other.data[..., :slots, :])
        self.data[..., slots:, :].index_fill_(2, rows, 0)  # the last prompt may have overflowed
        self.lengths.index_copy_(0, rows, other.lengths)


def within(visible: KVSpan, window: int, positions: Tensor) -> KVSpan:
    """Only the last `window` positions of each node's text, its own among them."""
    end, first, recent = visible
    start = (end if recent is None else positions + 1) - window
    start = start.clamp(min=0) if first is None else start.maximum(first)
    if recent is not None and window < recent.shape[2]:
        recent = F.pad(recent[..., -window:], (recent.shape[2] - window, 0), value=-1)
    return KVSpan(end, start.minimum(end), recent)
