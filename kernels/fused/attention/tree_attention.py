"""Launching attention: its tiles, its splits over a long text, and its gradient."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from drafthead.kernels.fused.attention.backward import attention_gradients
from drafthead.kernels.fused.attention.forward import attend, merge_splits
from drafthead.kernels.fused.common import (
    dot_precision,
    needs_grad,
    next_pow2,
    unit_stride,
)
from drafthead.kernels.fused.runtime.hardware import shared_memory
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.modes import INVARIANT
from drafthead.kernels.structs import KVSpan

SLOTS_PER_SPLIT = 256
UNSPLIT_SLOTS = 1024  # up to here, one pass costs less than a second launch to merge splits
ENOUGH_PROGRAMS = 256
AHEAD = 512


class Tiles(NamedTuple):
    queries: int
    slots: int
    warps: int
    lanes: bool


def _tiles(queries: int, sequences: int, tree: bool, most_slots: int) -> Tiles:
    """A small job wants many programs and few turns; a large one, to read the text only once."""
    small = INVARIANT or sequences * triton.cdiv(queries, 16) <= (132 if tree else ENOUGH_PROGRAMS)
    slots = min(128, most_slots)
    if small or (queries <= 32 and sequences <= 1024):
        rows = 16 if small else next_pow2(queries, 16)
        return Tiles(rows, slots, 8 if tree and rows == 16 and slots == 128 else 4, slots >= 64)
    return Tiles(min(next_pow2(queries, 16), 64), slots if tree else min(slots, 64), 4, False)


def _splits(programs: int, slots: int) -> int:
    if slots <= UNSPLIT_SLOTS:
        return 1
    if INVARIANT:
        return triton.cdiv(slots, UNSPLIT_SLOTS)
    return max(min(slots // SLOTS_PER_SPLIT, ENOUGH_PROGRAMS // programs), 1)


def _forward(
    q: Tensor, keys: Tensor, values: Tensor, visible: KVSpan, own: Tensor | None, training: bool
) -> tuple[Tensor, Tensor | None]:
    """The output and, in training, the log of each query's softmax denominator."""
    (batch, nodes, heads, size), (_, kv_heads, slots, _) = q.shape, keys.shape
    q, keys, values = unit_stride(q), unit_stride(keys), unit_stride(values)
    end, first, recent = visible
    group, block_d = heads // kv_heads, next_pow2(size, 16)
    window = 0 if recent is None else recent.shape[2]
    stage_bytes = 65536 if shared_memory(q.device) > 160 << 10 else 32768  # of keys and values
    most_slots = max(stage_bytes // (2 * block_d * q.element_size()), 32)
    if window == 8 and batch * kv_heads >= 32 and slots <= UNSPLIT_SLOTS and block_d <= 64:
        most_slots = 64  # which leaves shared memory for the next kernels to start in
    tiles = _tiles(nodes * group, batch * kv_heads, window > 0, most_slots)
    block_q = queries = tiles.queries
    if window:  # whole nodes, as many as one turn can list for
        block_q = max(block_q, next_pow2(group))
        queries = group * min(block_q // group, tiles.slots // window)
    grid = (batch * kv_heads, triton.cdiv(nodes * group, queries))
    splits = 1 if training else _splits(math.prod(grid), slots)

    parts = out = q.new_empty(q.shape)
    log_sums = None
    if splits > 1:
        parts = q.new_empty(batch * nodes * heads, splits, size, dtype=torch.float32)
    if splits > 1 or training:
        log_sums = q.new_empty(batch * nodes * heads, splits, dtype=torch.float32)
    launch(
        attend, (*grid, splits), q, keys, values, end,
        *(None if x is None else x.contiguous() for x in (first, recent, own)), parts, log_sums,
        *q.stride()[:3], *keys.stride()[:3], *values.stride()[:3], *end.stride(),
        nodes, 0 if own is None else own.shape[2], slots, math.log2(math.e) / math.sqrt(size),
        window, UNSPLIT_SLOTS if INVARIANT else 0, kv_heads, group, size, queries,
        block_q, tiles.slots, block_d, dot_precision(q), tiles.warps if tiles.lanes else 0,
        AHEAD if splits == 1 and grid[0] <= 64 else 0,
        num_warps=tiles.warps, num_stages=2 if q.dtype == torch.float32 else 3,
    )  # fmt: skip
    if splits > 1:
        launch(
            merge_splits, (len(parts),), parts, log_sums, out, splits, size, block_d, num_warps=1
        )
    return out, log_sums


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, keys: Tensor, values: Tensor, own: Tensor | None, visible: KVSpan
    ) -> Tensor:
        out, log_sums = _forward(q, keys, values, visible, own, training=True)
        first = torch.zeros_like(visible.end) if visible.first is None else visible.first
        ctx.save_for_backward(out, log_sums, visible.end, first, q, keys, values, own)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, log_sums, end, first, q, keys, values, own = ctx.saved_tensors
        return *attention_gradients(grad, out, log_sums, (q, keys, values, own), end, first), None


def tree_attention(
    q: Tensor, keys: Tensor, values: Tensor, visible: KVSpan, own: Tensor | None = None
) -> Tensor:
    if not needs_grad(q, keys, values, own):
        return _forward(q, keys, values, visible, own, training=False)[0]
    if visible.recent is not None:
        raise ValueError("attention over a tree has no gradient")
    return _Attention.apply(q, keys, values, own, visible)
