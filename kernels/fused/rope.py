"""Rotary position embeddings. The gradient of a rotation is the rotation back."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import (
    Int,
    OptionalScalar,
    Struct,
    as_rows,
    needs_grad,
    next_pow2,
    unit_stride,
)
from drafthead.kernels.fused.gemm.mainloop import begin, pairs, place
from drafthead.kernels.fused.gemm.operands import prepare
from drafthead.kernels.fused.norm import rms_norm
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.quantization import Weight
from drafthead.kernels.structs import Norm


@triton.jit(do_not_specialize=["offset"])
def _apply_rope(
    x: tl.tensor, positions: tl.tensor, gain: tl.tensor, out: tl.tensor, stride: Int, offset: Int,
    log_theta: float, sign: float, eps: OptionalScalar, HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    token = tl.program_id(0).to(tl.int64)
    heads, cols = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    at, inside = heads * 2 * HALF + cols, (heads < HEADS) & (cols < HALF)
    low = tl.load(x + token * stride + at, inside, 0.0).to(tl.float32)
    high = tl.load(x + token * stride + at + HALF, inside, 0.0).to(tl.float32)
    position = (tl.load(positions + token) + offset).to(tl.float32)
    if gain is not None:
        low_gain = tl.load(gain + cols, cols < HALF, 0.0)
        high_gain = tl.load(gain + HALF + cols, cols < HALF, 0.0)
    if eps is not None:
        factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low, high = low * factor, high * factor
    if gain is not None:
        low, high = low * low_gain, high * high_gain
    angles = position * tl.exp2(cols.to(tl.float32) * (-log_theta / HALF))
    c, s = tl.cos(angles), tl.sin(angles) * sign
    out += token * HEADS * 2 * HALF + at
    tl.store(out, low * c - high * s, inside)
    tl.store(out + HALF, high * c + low * s, inside)


def _turn(
    x: Tensor, positions: Tensor, theta: float, offset: int, norm: Norm | None = None, sign: int = 1
) -> Tensor:
    rows, out, (heads, size) = as_rows(x.flatten(2)), x.new_empty(x.shape), x.shape[2:]
    gain, eps = norm[:2] if norm else (None, None)
    gain = None if gain is None else gain.contiguous()
    launch(
        _apply_rope, (len(rows),), rows, positions.contiguous(), gain, out, rows.stride(0), offset,
        math.log2(theta), float(sign), eps, heads, size // 2,
        next_pow2(heads), next_pow2(size // 2),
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
        return _turn(grad, positions, theta, offset, sign=-1), None, None, None


def apply_rope(
    x: Tensor, positions: Tensor, theta: float, offset: int = 0, norm: Norm | None = None
) -> Tensor:
    if not needs_grad(x, norm.weight if norm else None):
        return _turn(x, positions, theta, offset, norm)
    return _Rotate.apply(
        x if norm is None else rms_norm(x, norm.weight, norm.eps), positions, theta, offset
    )


@triton.jit
def _rope_cos_sin(
    positions: tl.tensor, frequencies: tl.tensor, cos: tl.tensor, sin: tl.tensor, gain: float,
    HALF: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    rates = tl.load(frequencies + cols, cols < HALF)
    pdl_sync(PDL)
    turned = tl.load(positions + token).to(tl.float32) * rates
    tl.store(cos + token * HALF + cols, tl.cos(turned) * gain, cols < HALF)
    tl.store(sin + token * HALF + cols, tl.sin(turned) * gain, cols < HALF)


def rope_cos_sin(
    positions: Tensor, frequencies: Tensor, gain: float = 1.0
) -> tuple[Tensor, Tensor]:
    half = len(frequencies)
    cos, sin = (frequencies.new_empty(*positions.shape, half) for _ in range(2))
    launch(
        _rope_cos_sin, (positions.numel(),), positions.contiguous(), frequencies.contiguous(),
        cos, sin, float(gain), half, next_pow2(half), num_warps=1,
    )  # fmt: skip
    return cos, sin


@triton.jit(do_not_specialize=["rows", "nodes"])
def _qkv_rope_cache(
    o: Struct, cos: tl.tensor, sin: tl.tensor, cache: tl.tensor, lengths: tl.tensor, out: tl.tensor,
    rows: Int, nodes: Int, kind_stride: Int, row_stride: Int, head_stride: Int, slot_stride: Int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, L: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0)
    token, pair = place(tile, L)
    row, node = (token.to(tl.int32) // nodes).to(tl.int64), token.to(tl.int32) % nodes
    head, dim = (pair // L.half)[None, :], (pair % L.half)[None, :]
    held = begin(o, tile, rows, L, PDL)
    turns = (token < rows) & (head < HEADS + KV_HEADS)  # a value is turned by no angle
    c = tl.load(cos + token * L.half + dim, turns, 1.0).to(tl.float32)
    s = tl.load(sin + token * L.half + dim, turns, 0.0).to(tl.float32)
    slot = tl.load(lengths + row, token < rows, 0) + node
    low, high = pairs(o, held, tile, rows, L)
    low, high = low * c - high * s, high * c + low * s

    at, is_query = (token * HEADS + head) * (2 * L.half) + dim, (token < rows) & (head < HEADS)
    tl.store(out + at, low, is_query)
    tl.store(out + at + L.half, high, is_query)
    kv = tl.maximum(head - HEADS, 0).to(tl.int64)
    at = kv // KV_HEADS * kind_stride + kv % KV_HEADS * head_stride + dim
    at += row * row_stride + slot * slot_stride
    is_cached = (token < rows) & (head >= HEADS) & (head < HEADS + 2 * KV_HEADS)
    tl.store(cache + at, low, is_cached)
    tl.store(cache + at + L.half, high, is_cached)


def qkv_rope_cache(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    angles: tuple[Tensor, Tensor],
    cache: Tensor,
    lengths: Tensor,
) -> Tensor:
    (batch, nodes, _), (_, _, kv_heads, _, size) = x.shape, cache.shape
    operands, rows, layout = prepare(x, weight, bias, norm, half=size // 2)
    heads = layout.width // size - 2 * kv_heads
    out, target = x.new_empty(batch, nodes, heads, size), unit_stride(cache)
    launch(
        _qkv_rope_cache, (layout.tiles(rows),), operands, *(a.contiguous() for a in angles), target,
        lengths.contiguous(), out, rows, nodes, *target.stride()[:4], heads, kv_heads, layout,
        **layout.options,
    )  # fmt: skip
    if target is not cache:
        cache.copy_(target)
    return out
