"""The gradients of attention, recomputing its weights tile by tile.

With p the weights, g the gradient of the output o, and c = sum(g o) for each query:
    ds = p (g @ v.T - c),  dq = ds @ k / sqrt(D),  dk = ds.T @ q / sqrt(D),  dv = p.T @ g
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, dot_precision, next_pow2

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(do_not_specialize=["nodes", "slots", "owned"])
def _query_gradients(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, ends: tl.tensor, firsts: tl.tensor,
    own: tl.tensor, out: tl.tensor, grad: tl.tensor, log_sums: tl.tensor, centres: tl.tensor,
    dq: tl.tensor, d_own: tl.tensor, nodes: Int, slots: Int, owned: Int, scale: float,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    node = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real, node = node < nodes, row * nodes + tl.minimum(node, nodes - 1)
    dims = tl.arange(0, BLOCK_D)[None, :]
    at, inside = (node[:, None] * HEADS + head) * SIZE + dims, real[:, None] & (dims < SIZE)
    queries, g = tl.load(q + at, inside, 0.0), tl.load(grad + at, inside, 0.0)
    centre = tl.sum(g.to(tl.float32) * tl.load(out + at, inside, 0.0).to(tl.float32), 1)
    tl.store(centres + node * HEADS + head, centre, real)
    log_sum = tl.load(log_sums + node * HEADS + head)
    end, first = tl.load(ends + node).to(tl.int32), tl.load(firsts + node).to(tl.int32)
    stop, result = tl.max(end), tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for start in range(tl.min(first), stop, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        kv_at = ((row * slots + slot[:, None]) * (HEADS // GROUP) + head // GROUP) * SIZE + dims
        held = (slot[:, None] < stop) & (dims < SIZE)
        k, v = tl.load(keys + kv_at, held, 0.0), tl.load(values + kv_at, held, 0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision=PRECISION) * (scale * LOG2_E)
        sees = (slot[None, :] >= first[:, None]) & (slot[None, :] < end[:, None])
        p = tl.where(sees, tl.exp2(scores - log_sum[:, None]), 0.0)
        ds = p * (tl.dot(g, tl.trans(v), input_precision=PRECISION) - centre[:, None])
        result = tl.dot(ds.to(k.dtype), k, result, input_precision=PRECISION)
    if own is not None:
        wide_q, wide_g = queries.to(tl.float32), g.to(tl.float32)
        for index in range(owned):
            entry = (node[:, None] * owned + index) * 2
            own_at = (entry * (HEADS // GROUP) + head // GROUP) * SIZE + dims
            own_k = tl.load(own + own_at, inside, 0.0).to(tl.float32)
            own_v = tl.load(own + own_at + HEADS // GROUP * SIZE, inside, 0.0).to(tl.float32)
            own_p = tl.exp2(tl.sum(wide_q * own_k, 1) * (scale * LOG2_E) - log_sum)[:, None]
            own_ds = own_p * (tl.sum(wide_g * own_v, 1) - centre)[:, None]
            result += own_ds * own_k
            tl.store(d_own + (entry * HEADS + head) * SIZE + dims, own_ds * wide_q * scale, inside)
            tl.store(d_own + ((entry + 1) * HEADS + head) * SIZE + dims, own_p * wide_g, inside)
    tl.store(dq + at, result * scale, inside)


@triton.jit(do_not_specialize=["nodes", "slots"])
def _key_gradients(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, ends: tl.tensor, firsts: tl.tensor,
    grad: tl.tensor, log_sums: tl.tensor, centres: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    nodes: Int, slots: Int, scale: float,
    HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) // (HEADS // GROUP)).to(tl.int64)
    kv_head, low = tl.program_id(0) % (HEADS // GROUP), tl.program_id(1) * BLOCK
    slot, dims = low + tl.arange(0, BLOCK), tl.arange(0, BLOCK_D)[None, :]
    kv_at = ((row * slots + slot[:, None]) * (HEADS // GROUP) + kv_head) * SIZE + dims
    held = (slot[:, None] < slots) & (dims < SIZE)
    k, v = tl.load(keys + kv_at, held, 0.0), tl.load(values + kv_at, held, 0.0)
    ends += row * nodes
    firsts += row * nodes

    # In a packed row, the queries that see these keys are a short stretch. Find it first.
    begin, stop = nodes, 0
    for start in range(0, nodes, 2048):
        index = start + tl.arange(0, 2048)
        meets = tl.load(ends + index, index < nodes, 0) > low
        meets &= tl.load(firsts + index, index < nodes, 0) < low + BLOCK
        begin = tl.minimum(begin, tl.min(tl.where(meets, index, nodes)))
        stop = tl.maximum(stop, tl.max(tl.where(meets, index + 1, 0)))

    k_sum, v_sum = tl.zeros([BLOCK, BLOCK_D], tl.float32), tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for member in range(GROUP):
        for start in range(begin, stop, BLOCK):
            node = start + tl.arange(0, BLOCK)
            real, place = node < stop, (row * nodes + node) * HEADS + kv_head * GROUP + member
            at, inside = place[:, None] * SIZE + dims, real[:, None] & (dims < SIZE)
            queries, g = tl.load(q + at, inside, 0.0), tl.load(grad + at, inside, 0.0)
            end = tl.load(ends + node, real, 0).to(tl.int32)
            first = tl.load(firsts + node, real, 0).to(tl.int32)
            scores = tl.dot(k, tl.trans(queries), input_precision=PRECISION) * (scale * LOG2_E)
            sees = (slot[:, None] >= first[None, :]) & (slot[:, None] < end[None, :])
            p = tl.where(sees, tl.exp2(scores - tl.load(log_sums + place, real, 0.0)[None, :]), 0.0)
            v_sum = tl.dot(p.to(g.dtype), g, v_sum, input_precision=PRECISION)
            dp = tl.dot(v, tl.trans(g), input_precision=PRECISION)
            ds = p * (dp - tl.load(centres + place, real, 0.0)[None, :])
            k_sum = tl.dot(ds.to(g.dtype), queries, k_sum, input_precision=PRECISION)
    tl.store(dk + kv_at, k_sum * scale, held)
    tl.store(dv + kv_at, v_sum, held)


def attention_gradients(
    grad: Tensor,
    out: Tensor,
    log_sums: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None],
    end: Tensor,
    first: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of q, keys, values and own. `log_sums` are the forward pass's, in base 2."""
    q, keys, values, own = inputs
    (batch, nodes, heads, size), (_, kv_heads, slots, _) = q.shape, keys.shape
    keys, values = keys.transpose(1, 2).contiguous(), values.transpose(1, 2).contiguous()
    q, grad, end, first = q.contiguous(), grad.contiguous(), end.contiguous(), first.contiguous()
    dq, dk, dv, centres = map(torch.empty_like, (q, keys, values, log_sums))
    owned, d_own = 0, None
    if own is not None:
        own, owned = own.contiguous(), own.shape[2]
        d_own = q.new_empty(batch, nodes, owned, 2, kv_heads, heads // kv_heads, size)
    block_d = next_pow2(size, 16)
    block = 64 if block_d * q.element_size() <= 256 and q.dtype != torch.float32 else 32
    sizes = (1 / math.sqrt(size), heads, heads // kv_heads, size, block, block_d, dot_precision(q))
    _query_gradients[(batch * heads, triton.cdiv(nodes, block))](
        q, keys, values, end, first, own, out, grad, log_sums, centres, dq, d_own,
        nodes, slots, owned, *sizes, num_stages=2,
    )  # fmt: skip
    _key_gradients[(batch * kv_heads, triton.cdiv(slots, block))](
        q, keys, values, end, first, grad, log_sums, centres, dk, dv,
        nodes, slots, *sizes, num_stages=2,
    )  # fmt: skip
    return dq, dk.transpose(1, 2), dv.transpose(1, 2), None if d_own is None else d_own.sum(5)
