"""RMSNorm, SiLU-and-multiply and RoPE with the cache write. Forward only."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, as_rows, padded, unit_stride


@triton.jit
def _rms_norm(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, total: tl.tensor,
    x_stride: Int, residual_stride: Int, eps: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    cols = tl.arange(0, BLOCK)
    inside = cols < WIDTH
    scale = tl.load(weight + cols, inside).to(tl.float32)
    value = tl.load(x + row * x_stride + cols, inside, 0.0).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + row * residual_stride + cols, inside, 0.0).to(tl.float32)
        rounded = value.to(total.dtype.element_ty)
        tl.store(total + row * WIDTH + cols, rounded, inside)
        value = rounded.to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps)
    tl.store(out + row * WIDTH + cols, value * scale, inside)


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, added = as_rows(x), None if residual is None else as_rows(residual)
    out = x.new_empty(x.shape)
    total = x if added is None else torch.empty_like(out)
    block = padded(x.shape[-1])
    _rms_norm[(len(rows),)](
        rows, added, weight.contiguous(), out, total,
        rows.stride(0), 0 if added is None else added.stride(0), eps,
        x.shape[-1], block, num_warps=min(max(block // 256, 1), 16),
    )  # fmt: skip
    return out, total


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _norm(x, None, weight, eps)[0]


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return _norm(x, residual, weight, eps)


@triton.jit
def _silu_mul(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, gate_stride: Int, up_stride: Int,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    cols = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = cols < WIDTH
    g = tl.load(gate + row * gate_stride + cols, inside).to(tl.float32)
    u = tl.load(up + row * up_stride + cols, inside).to(tl.float32)
    tl.store(out + row * WIDTH + cols, g * tl.sigmoid(g) * u, inside)


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    out, width, block = gate.new_empty(gate.shape), gate.shape[-1], 1024
    gate, up = as_rows(gate), as_rows(up)
    grid = (len(gate), triton.cdiv(width, block))
    _silu_mul[grid](gate, up, out, gate.stride(0), up.stride(0), width, block)
    return out


@triton.jit(do_not_specialize=["nodes"])
def _rope_and_cache(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, cos: tl.tensor, sin: tl.tensor,
    keys: tl.tensor, values: tl.tensor, lengths: tl.tensor, out: tl.tensor,
    q_stride: Int, k_stride: Int, v_stride: Int,
    row_stride: Int, head_stride: Int, slot_stride: Int, nodes: Int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KV: tl.constexpr, BLOCK_HALF: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = token // nodes
    slot = tl.load(lengths + row) + token % nodes
    cols = tl.arange(0, BLOCK_HALF)[None, :]
    c = tl.load(cos + token * HALF + cols, cols < HALF).to(tl.float32)
    s = tl.load(sin + token * HALF + cols, cols < HALF).to(tl.float32)

    heads, kv_heads = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_KV)[:, None]
    at, inside = heads * 2 * HALF + cols, (heads < HEADS) & (cols < HALF)
    kv_at, kv_inside = kv_heads * 2 * HALF + cols, (kv_heads < KV_HEADS) & (cols < HALF)
    q_low = tl.load(q + token * q_stride + at, inside).to(tl.float32)
    q_high = tl.load(q + token * q_stride + at + HALF, inside).to(tl.float32)
    k_low = tl.load(k + token * k_stride + kv_at, kv_inside).to(tl.float32)
    k_high = tl.load(k + token * k_stride + kv_at + HALF, kv_inside).to(tl.float32)
    v_low = tl.load(v + token * v_stride + kv_at, kv_inside)
    v_high = tl.load(v + token * v_stride + kv_at + HALF, kv_inside)

    out += token * HEADS * 2 * HALF + at
    tl.store(out, q_low * c - q_high * s, inside)
    tl.store(out + HALF, q_high * c + q_low * s, inside)
    cached = row * row_stride + kv_heads.to(tl.int64) * head_stride + slot * slot_stride + cols
    tl.store(keys + cached, k_low * c - k_high * s, kv_inside)
    tl.store(keys + cached + HALF, k_high * c + k_low * s, kv_inside)
    tl.store(values + cached, v_low, kv_inside)
    tl.store(values + cached + HALF, v_high, kv_inside)


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, lengths: Tensor
) -> Tensor:
    (batch, nodes, heads, size), kv_heads = q.shape, k.shape[2]
    out, target = q.new_empty(q.shape), unit_stride(cache)
    q, k, v = (as_rows(x.flatten(2)) for x in (q, k, v))
    _rope_and_cache[(batch * nodes,)](
        q, k, v, cos.contiguous(), sin.contiguous(), target[0], target[1], lengths.contiguous(),
        out, q.stride(0), k.stride(0), v.stride(0), *target.stride()[1:4], nodes,
        heads, kv_heads, size // 2, padded(heads), padded(kv_heads), padded(size // 2),
    )  # fmt: skip
    if target is not cache:
        cache.copy_(target)
    return out
