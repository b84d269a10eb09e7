"""Flash attention over a KV cache, with the query heads of one KV head packed into one tile."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.attention_backward import attention_gradients
from drafthead.kernels.fused.common import Int, dot_precision, needs_grad, padded, unit_stride
from drafthead.kernels.structs import Visible

SLOTS_PER_SPLIT = 512
UNSPLIT_SLOTS = 1024  # up to here, one pass costs less than a second launch to merge splits
ENOUGH_PROGRAMS = 256


@triton.jit(do_not_specialize=["nodes", "masked", "owned", "end_row", "end_node"])
def _attend(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, ends: tl.tensor, firsts: tl.tensor,
    mask: tl.tensor, own: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
    q_row: Int, q_node: Int, q_head: Int, k_row: Int, k_head: Int, k_slot: Int,
    v_row: Int, v_head: Int, v_slot: Int, end_row: Int, end_node: Int,
    nodes: Int, masked: Int, owned: Int, scale: float, BITS: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    split = tl.program_id(2)
    query = tl.program_id(1) * BLOCK_Q + tl.arange(0, BLOCK_Q)
    real = query < nodes * GROUP
    node, head = tl.minimum(query // GROUP, nodes - 1), kv_head * GROUP + query % GROUP
    dims = tl.arange(0, BLOCK_D)[None, :]
    q += row * q_row + node[:, None].to(tl.int64) * q_node + head[:, None] * q_head
    queries = tl.load(q + dims, dims < SIZE, 0.0)
    end = tl.load(ends + row * end_row + node * end_node).to(tl.int32)
    if firsts is not None:
        first = tl.load(firsts + row * nodes + node).to(tl.int32)
        begin = tl.min(first)
    else:
        begin = 0
    stop = tl.max(end) + masked
    keys += row * k_row + kv_head * k_head
    values += row * v_row + kv_head * v_head

    if BITS:  # a mask of up to 64 nodes is one word for each query, read once
        places = tl.arange(0, 64)[None, :]
        flags = tl.load(mask + (row * nodes + node[:, None]) * masked + places, places < masked, 0)
        word = tl.sum(flags.to(tl.int64) << places.to(tl.int64), 1)[:, None]
    top = tl.full([BLOCK_Q], -1e30, tl.float32)  # finite, for a split that sees nothing
    total = tl.zeros([BLOCK_Q], tl.float32)
    acc = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for start in range(begin + split * BLOCK_S, stop, SPLITS * BLOCK_S):
        slots = start + tl.arange(0, BLOCK_S)
        held = (slots[:, None] < stop) & (dims < SIZE)
        k = tl.load(keys + slots[:, None] * k_slot + dims, held, 0.0)
        v = tl.load(values + slots[:, None] * v_slot + dims, held, 0.0)
        past_end = slots[None, :] - end[:, None]
        sees = past_end < 0
        if firsts is not None:
            sees &= slots[None, :] >= first[:, None]
        if BITS:
            in_word = (past_end >= 0) & (past_end < 64)
            sees |= in_word & (((word >> (past_end & 63).to(tl.int64)) & 1) != 0)
        elif mask is not None:
            in_tree = (past_end >= 0) & (past_end < masked)
            bits = tl.load(mask + (row * nodes + node[:, None]) * masked + past_end, in_tree, 0)
            sees |= bits != 0
        scores = tl.dot(queries, tl.trans(k), input_precision=PRECISION) * scale
        scores = tl.where(sees, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay[:, None], input_precision=PRECISION)
        top = new_top

    if own is not None:
        for index in range(split, owned, SPLITS):
            at = (((row * nodes + node[:, None]) * owned + index) * 2 * KV_HEADS + kv_head) * SIZE
            own_k = tl.load(own + at + dims, dims < SIZE, 0.0).to(tl.float32)
            own_v = tl.load(own + at + KV_HEADS * SIZE + dims, dims < SIZE, 0.0).to(tl.float32)
            score = tl.sum(queries.to(tl.float32) * own_k, 1) * scale
            own_top = tl.maximum(top, score)
            weight, own_decay = tl.exp2(score - own_top), tl.exp2(top - own_top)
            total, top = total * own_decay + weight, own_top
            acc = acc * own_decay[:, None] + weight[:, None] * own_v

    total = tl.maximum(total, 1e-30)
    place = ((row * nodes + node) * KV_HEADS * GROUP + head) * SPLITS + split
    inside = real[:, None] & (dims < SIZE)
    tl.store(out + place[:, None] * SIZE + dims, acc / total[:, None], inside)
    if log_sums is not None:
        tl.store(log_sums + place, top + tl.log2(total), real)


@triton.jit
def _merge_splits(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor,
    SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK_D: tl.constexpr,
) -> None:  # fmt: skip
    query = tl.program_id(0).to(tl.int64)
    places, dims = query * SPLITS + tl.arange(0, SPLITS), tl.arange(0, BLOCK_D)
    logs = tl.load(log_sums + places)
    part = tl.load(parts + places[:, None] * SIZE + dims[None, :], dims[None, :] < SIZE, 0.0)
    weights = tl.exp2(logs - tl.max(logs))
    merged = tl.sum(part * weights[:, None], 0) / tl.sum(weights)
    tl.store(out + query * SIZE + dims, merged, dims < SIZE)


def _tiles(queries: int, sequences: int, row_bytes: int) -> tuple[int, int, int]:
    """Queries and slots per tile, and warps. A small job wants many programs and few turns."""
    small = sequences * triton.cdiv(queries, 16) <= ENOUGH_PROGRAMS
    block_q = 16 if small or queries <= 32 else 64
    block_s = min(128 if small else 64, max(16384 // row_bytes, 16))
    return block_q, block_s, 4


def _forward(
    q: Tensor, keys: Tensor, values: Tensor, visible: Visible, own: Tensor | None, training: bool
) -> tuple[Tensor, Tensor | None]:
    """The output and, in training, the log of each query's softmax denominator."""
    (batch, nodes, heads, size), (_, kv_heads, slots, _) = q.shape, keys.shape
    q, keys, values = unit_stride(q), unit_stride(keys), unit_stride(values)
    end, first, mask = visible
    group, block_d = heads // kv_heads, padded(size, 16)
    block_q, block_s, warps = _tiles(nodes * group, batch * kv_heads, block_d * q.element_size())
    grid = (batch * kv_heads, triton.cdiv(nodes * group, block_q))
    splits = 1
    if slots > UNSPLIT_SLOTS and not training:
        room = ENOUGH_PROGRAMS // math.prod(grid)
        splits = padded(max(min(slots // SLOTS_PER_SPLIT, room), 1))

    parts = out = q.new_empty(q.shape)
    log_sums = None
    if splits > 1:
        parts = q.new_empty(batch * nodes * heads, splits, size, dtype=torch.float32)
    if splits > 1 or training:
        log_sums = q.new_empty(batch * nodes * heads, splits, dtype=torch.float32)
    _attend[(*grid, splits)](
        q, keys, values, end, None if first is None else first.contiguous(),
        None if mask is None else mask.contiguous().view(torch.uint8),
        None if own is None else own.contiguous(), parts, log_sums,
        *q.stride()[:3], *keys.stride()[:3], *values.stride()[:3], *end.stride(),
        nodes, 0 if mask is None else mask.shape[-1], 0 if own is None else own.shape[2],
        math.log2(math.e) / math.sqrt(size), mask is not None and mask.shape[-1] <= 64,
        kv_heads, group, size, splits, block_q, block_s, block_d, dot_precision(q),
        num_warps=warps, num_stages=2 if q.dtype == torch.float32 else 3,
    )  # fmt: skip
    if splits > 1:
        _merge_splits[(len(parts),)](parts, log_sums, out, size, splits, block_d, num_warps=1)
    return out, log_sums


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, keys: Tensor, values: Tensor, own: Tensor | None, visible: Visible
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
    q: Tensor, keys: Tensor, values: Tensor, visible: Visible, own: Tensor | None = None
) -> Tensor:
    if not needs_grad(q, keys, values, own):
        return _forward(q, keys, values, visible, own, training=False)[0]
    if visible.mask is not None:
        raise ValueError("attention under a tree mask has no gradient")
    return _Attention.apply(q, keys, values, own, visible)
