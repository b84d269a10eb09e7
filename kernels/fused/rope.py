"""Rotary position embeddings. The gradient of a rotation is the rotation back."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, as_rows, needs_grad, padded, unit_stride


@triton.jit(do_not_specialize=["offset"])
def _rotate(
    x: tl.tensor, positions: tl.tensor, out: tl.tensor, stride: Int, offset: Int,
    log_theta: float, sign: float, HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    heads, cols = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    at, inside = heads * 2 * HALF + cols, (heads < HEADS) & (cols < HALF)
    low = tl.load(x + token * stride + at, inside).to(tl.float32)
    high = tl.load(x + token * stride + at + HALF, inside).to(tl.float32)
    position = (tl.load(positions + token) + offset).to(tl.float32)
    angles = position * tl.exp2(cols.to(tl.float32) * (-log_theta / HALF))
    c, s = tl.cos(angles), tl.sin(angles) * sign
    out += token * HEADS * 2 * HALF + at
    tl.store(out, low * c - high * s, inside)
    tl.store(out + HALF, high * c + low * s, inside)


def _turn(x: Tensor, positions: Tensor, theta: float, offset: int, sign: float = 1.0) -> Tensor:
    rows, out, (heads, size) = as_rows(x.flatten(2)), x.new_empty(x.shape), x.shape[2:]
    _rotate[(len(rows),)](
        rows, positions.contiguous(), out, rows.stride(0), offset, math.log2(theta), sign,
        heads, size // 2, padded(heads), padded(size // 2),
    )  # fmt: skip
    return out


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, theta: float, offset: int) -> Tensor:
        ctx.turn = (positions, theta, offset)
        return _turn(x, positions, theta, offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        positions, theta, offset = ctx.turn
        return _turn(grad, positions, theta, offset, sign=-1.0), None, None, None


def rotate(x: Tensor, positions: Tensor, theta: float, offset: int = 0) -> Tensor:
    return (_Rotate.apply if needs_grad(x) else _turn)(x, positions, theta, offset)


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
