"""FlashAttention's backward pass, which recomputes the probabilities tile by tile.

With p the probabilities, do the gradient of the output o, and delta = sum(do o) for each query:
    ds = p (do @ v.T - delta),  dq = ds @ k / sqrt(D),  dk = ds.T @ q / sqrt(D),  dv = p.T @ do
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, dot_precision, next_pow2
from drafthead.kernels.fused.runtime.hardware import shared_memory
from drafthead.kernels.fused.runtime.launch import launch_plain

LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit(do_not_specialize=["nodes", "slots", "num_extra"])
def _dq_kernel(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, ends: tl.tensor, firsts: tl.tensor,
    extra_kv: tl.tensor, out: tl.tensor, grad: tl.tensor, lse: tl.tensor, deltas: tl.tensor,
    dq: tl.tensor, d_extra: tl.tensor, nodes: Int, slots: Int, num_extra: Int, scale: float,
    HEADS: tl.constexpr, GQA: tl.constexpr, D: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Also writes the extra keys' and values' gradients, and the deltas for `_dk_dv_kernel`."""
    KV_HEADS: tl.constexpr = HEADS // GQA
    seq, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    node = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    valid, node = node < nodes, seq * nodes + tl.minimum(node, nodes - 1)
    dims = tl.arange(0, BLOCK_D)[None, :]
    q_offs, q_mask = (node[:, None] * HEADS + head) * D + dims, valid[:, None] & (dims < D)
    queries, do = tl.load(q + q_offs, q_mask, 0.0), tl.load(grad + q_offs, q_mask, 0.0)
    delta = tl.sum(do.to(tl.float32) * tl.load(out + q_offs, q_mask, 0.0).to(tl.float32), 1)
    tl.store(deltas + node * HEADS + head, delta, valid)
    row_lse = tl.load(lse + node * HEADS + head)
    end, first = tl.load(ends + node).to(tl.int32), tl.load(firsts + node).to(tl.int32)
    hi, acc = tl.max(end), tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for start in range(tl.min(first), hi, BLOCK):
        slot = start + tl.arange(0, BLOCK)
        kv_offs = ((seq * slots + slot[:, None]) * KV_HEADS + head // GQA) * D + dims
        kv_mask = (slot[:, None] < hi) & (dims < D)
        k, v = tl.load(keys + kv_offs, kv_mask, 0.0), tl.load(values + kv_offs, kv_mask, 0.0)
        scores = tl.dot(queries, tl.trans(k), input_precision=PRECISION) * (scale * LOG2_E)
        mask = (slot[None, :] >= first[:, None]) & (slot[None, :] < end[:, None])
        p = tl.where(mask, tl.exp2(scores - row_lse[:, None]), 0.0)
        ds = p * (tl.dot(do, tl.trans(v), input_precision=PRECISION) - delta[:, None])
        acc = tl.dot(ds.to(k.dtype), k, acc, input_precision=PRECISION)
    if extra_kv is not None:
        q32, do32 = queries.to(tl.float32), do.to(tl.float32)
        for i in range(num_extra):
            entry = (node[:, None] * num_extra + i) * 2
            offs = (entry * KV_HEADS + head // GQA) * D + dims
            extra_k = tl.load(extra_kv + offs, q_mask, 0.0).to(tl.float32)
            extra_v = tl.load(extra_kv + offs + KV_HEADS * D, q_mask, 0.0).to(tl.float32)
            extra_p = tl.exp2(tl.sum(q32 * extra_k, 1) * (scale * LOG2_E) - row_lse)[:, None]
            extra_ds = extra_p * (tl.sum(do32 * extra_v, 1) - delta)[:, None]
            acc += extra_ds * extra_k
            tl.store(d_extra + (entry * HEADS + head) * D + dims, extra_ds * q32 * scale, q_mask)
            tl.store(d_extra + ((entry + 1) * HEADS + head) * D + dims, extra_p * do32, q_mask)
    tl.store(dq + q_offs, acc * scale, q_mask)


@triton.jit(do_not_specialize=["nodes", "slots"])
def _dk_dv_kernel(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, ends: tl.tensor, firsts: tl.tensor,
    grad: tl.tensor, lse: tl.tensor, deltas: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    nodes: Int, slots: Int, scale: float,
    HEADS: tl.constexpr, GQA: tl.constexpr, D: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    KV_HEADS: tl.constexpr = HEADS // GQA
    seq = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head, first_slot = tl.program_id(0) % KV_HEADS, tl.program_id(1) * BLOCK
    slot, dims = first_slot + tl.arange(0, BLOCK), tl.arange(0, BLOCK_D)[None, :]
    kv_offs = ((seq * slots + slot[:, None]) * KV_HEADS + kv_head) * D + dims
    kv_mask = (slot[:, None] < slots) & (dims < D)
    k, v = tl.load(keys + kv_offs, kv_mask, 0.0), tl.load(values + kv_offs, kv_mask, 0.0)
    ends += seq * nodes
    firsts += seq * nodes

    # With packed sequences, only a short range of queries attends to these keys. Find it first.
    lo, hi = nodes, 0
    for start in range(0, nodes, 2048):
        index = start + tl.arange(0, 2048)
        attends = tl.load(ends + index, index < nodes, 0) > first_slot
        attends &= tl.load(firsts + index, index < nodes, 0) < first_slot + BLOCK
        lo = tl.minimum(lo, tl.min(tl.where(attends, index, nodes)))
        hi = tl.maximum(hi, tl.max(tl.where(attends, index + 1, 0)))

    dk_acc, dv_acc = tl.zeros([BLOCK, BLOCK_D], tl.float32), tl.zeros([BLOCK, BLOCK_D], tl.float32)
    for head in range(GQA):
        for start in range(lo, hi, BLOCK):
            node = start + tl.arange(0, BLOCK)
            valid, query = node < hi, (seq * nodes + node) * HEADS + kv_head * GQA + head
            q_offs, q_mask = query[:, None] * D + dims, valid[:, None] & (dims < D)
            queries, do = tl.load(q + q_offs, q_mask, 0.0), tl.load(grad + q_offs, q_mask, 0.0)
            end = tl.load(ends + node, valid, 0).to(tl.int32)
            first = tl.load(firsts + node, valid, 0).to(tl.int32)
            scores = tl.dot(k, tl.trans(queries), input_precision=PRECISION) * (scale * LOG2_E)
            mask = (slot[:, None] >= first[None, :]) & (slot[:, None] < end[None, :])
            p = tl.where(mask, tl.exp2(scores - tl.load(lse + query, valid, 0.0)[None, :]), 0.0)
            dv_acc = tl.dot(p.to(do.dtype), do, dv_acc, input_precision=PRECISION)
            dp = tl.dot(v, tl.trans(do), input_precision=PRECISION)
            ds = p * (dp - tl.load(deltas + query, valid, 0.0)[None, :])
            dk_acc = tl.dot(ds.to(do.dtype), queries, dk_acc, input_precision=PRECISION)
    tl.store(dk + kv_offs, dk_acc * scale, kv_mask)
    tl.store(dv + kv_offs, dv_acc, kv_mask)


def attention_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor | None],
    end: Tensor,
    first: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of `inputs`: q, keys, values and extra_kv."""
    q, keys, values, extra_kv = inputs
    (batch, nodes, heads, head_dim), (_, kv_heads, slots, _) = q.shape, keys.shape
    keys, values = keys.transpose(1, 2).contiguous(), values.transpose(1, 2).contiguous()
    q, grad, end, first = q.contiguous(), grad.contiguous(), end.contiguous(), first.contiguous()
    dq, dk, dv, deltas = map(torch.empty_like, (q, keys, values, lse))
    gqa, num_extra, d_extra = heads // kv_heads, 0, None
    if extra_kv is not None:
        extra_kv, num_extra = extra_kv.contiguous(), extra_kv.shape[2]
        d_extra = q.new_empty(batch, nodes, num_extra, 2, kv_heads, gqa, head_dim)
    block_d = next_pow2(head_dim, 16)
    block = 64 if block_d * q.element_size() <= 256 and q.dtype != torch.float32 else 32
    if (4 * block_d + 2 * block) * block * q.element_size() > shared_memory(q.device):
        block //= 2  # shared memory holds a tile each of q, k, v and do, and two of probabilities
    common = (1 / math.sqrt(head_dim), heads, gqa, head_dim, block, block_d, dot_precision(q))
    launch_plain(
        _dq_kernel, (batch * heads, triton.cdiv(nodes, block)),
        q, keys, values, end, first, extra_kv, out, grad, lse, deltas, dq, d_extra,
        nodes, slots, num_extra, *common, num_stages=2,
    )  # fmt: skip
    launch_plain(
        _dk_dv_kernel, (batch * kv_heads, triton.cdiv(slots, block)),
        q, keys, values, end, first, grad, lse, deltas, dk, dv,
        nodes, slots, *common, num_stages=2,
    )  # fmt: skip
    return dq, dk.transpose(1, 2), dv.transpose(1, 2), None if d_extra is None else d_extra.sum(5)
