"""The static KV cache."""

from dataclasses import dataclass

import torch
from torch import Tensor

from drafthead.kernels import ops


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

    def keep(self, path: Tensor) -> None:
        """Move the nodes `path` [B, P] of the last pass to the slots after the verified ones."""
        if path.shape[1] > 1:
            ops.keep_path(self.data, self.lengths, path)

    def load(self, rows: Tensor, other: "KVCache") -> None:
        """Put the rows of a smaller cache in the places `rows`."""
        slots = other.data.shape[4]
        self.data[:, :, rows, :, :slots] = other.data
        self.data[:, :, rows, :, slots:] = 0  # the last prompt's, which may have overflowed
        self.lengths[rows] = other.lengths
