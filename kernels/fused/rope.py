"""Rotary position embeddings (RoPE), alone and as the epilogue of the QKV projection."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import (
    Descriptor,
    Int,
    OptionalScalar,
    Struct,
    as_rows,
    needs_grad,
    next_pow2,
    unit_stride,
)
from drafthead.kernels.fused.gemm.linear import Epilogue, launch_linear
from drafthead.kernels.fused.gemm.mainloop import (
    gemm_tile_pairs,
    prologue,
    sum_squares,
    tile_indices,
)
from drafthead.kernels.fused.gemm.operands import launch_gemm, prepare_gemm
from drafthead.kernels.fused.norm import rms_norm
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.quantization import Weight
from drafthead.kernels.structs import Norm


@triton.jit(do_not_specialize=["offset"])
def _apply_rope_kernel(
    x: tl.tensor, positions: tl.tensor, gain: tl.tensor, out: tl.tensor, stride: Int, offset: Int,
    log2_theta: float, sign: float, eps: OptionalScalar, HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    token = tl.program_id(0).to(tl.int64)
    heads, cols = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    offs, mask = heads * 2 * HALF + cols, (heads < HEADS) & (cols < HALF)
    x1 = tl.load(x + token * stride + offs, mask, 0.0).to(tl.float32)
    x2 = tl.load(x + token * stride + offs + HALF, mask, 0.0).to(tl.float32)
    position = (tl.load(positions + token) + offset).to(tl.float32)
    if gain is not None:
        gain1 = tl.load(gain + cols, cols < HALF, 0.0)
        gain2 = tl.load(gain + HALF + cols, cols < HALF, 0.0)
    if eps is not None:
        rstd = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / (2 * HALF) + eps)[:, None]
        x1, x2 = x1 * rstd, x2 * rstd
    if gain is not None:
        x1, x2 = x1 * gain1, x2 * gain2
    angles = position * tl.exp2(cols.to(tl.float32) * (-log2_theta / HALF))
    cos, sin = tl.cos(angles), tl.sin(angles) * sign
    out += token * HEADS * 2 * HALF + offs
    tl.store(out, x1 * cos - x2 * sin, mask)
    tl.store(out + HALF, x2 * cos + x1 * sin, mask)


def _rotate(
    x: Tensor, positions: Tensor, theta: float, offset: int, norm: Norm | None = None, sign: int = 1
) -> Tensor:
    rows, out = as_rows(x.flatten(2)), x.new_empty(x.shape)
    heads, half = x.shape[2], x.shape[3] // 2
    gain, eps = norm[:2] if norm else (None, None)
    gain = None if gain is None else gain.contiguous()
    launch(
        _apply_rope_kernel, (len(rows),), rows, positions.contiguous(), gain, out, rows.stride(0),
        offset, math.log2(theta), float(sign), eps, heads, half, next_pow2(heads), next_pow2(half),
    )  # fmt: skip
    return out


class _RoPE(torch.autograd.Function):
    """The backward pass is the inverse rotation."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, positions: Tensor, theta: float, offset: int) -> Tensor:
        ctx.rotation = (positions, theta, offset)
        return _rotate(x, positions, theta, offset)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        positions, theta, offset = ctx.rotation
        return _rotate(grad, positions, theta, offset, sign=-1), None, None, None


def apply_rope(
    x: Tensor, positions: Tensor, theta: float, offset: int = 0, norm: Norm | None = None
) -> Tensor:
    if not needs_grad(x, norm.weight if norm else None):
        return _rotate(x, positions, theta, offset, norm)
    x = x if norm is None else rms_norm(x, norm.weight, norm.eps)
    return _RoPE.apply(x, positions, theta, offset)


@triton.jit
def _rope_cos_sin_kernel(
    positions: tl.tensor, frequencies: tl.tensor, cos: tl.tensor, sin: tl.tensor, scale: float,
    HALF: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, cols = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inv_freq = tl.load(frequencies + cols, cols < HALF)
    pdl_sync(PDL)
    angles = tl.load(positions + token).to(tl.float32) * inv_freq
    tl.store(cos + token * HALF + cols, tl.cos(angles) * scale, cols < HALF)
    tl.store(sin + token * HALF + cols, tl.sin(angles) * scale, cols < HALF)


def rope_cos_sin(
    positions: Tensor, frequencies: Tensor, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    half = len(frequencies)
    cos, sin = (frequencies.new_empty(*positions.shape, half) for _ in range(2))
    launch(
        _rope_cos_sin_kernel, (positions.numel(),), positions.contiguous(),
        frequencies.contiguous(), cos, sin, float(scale), half, next_pow2(half), num_warps=1,
    )  # fmt: skip
    return cos, sin


class HeadNorms(NamedTuple):
    q_gain: Tensor
    k_gain: Tensor
    eps: float


@triton.jit
def _norm_heads(
    x1: tl.tensor, x2: tl.tensor, head: tl.tensor, dim: tl.tensor, norms: Struct,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, CFG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """RMSNorm of each Q and K head, in a tile of whole heads whose halves are x1 and x2."""
    HALF: tl.constexpr = CFG.pair_stride
    gain, is_q_or_k = tl.where(head < HEADS, norms.q_gain, norms.k_gain), head < HEADS + KV_HEADS
    gain1, gain2 = tl.load(gain + dim, is_q_or_k, 1.0), tl.load(gain + HALF + dim, is_q_or_k, 1.0)
    squares = (x1 * x1 + x2 * x2).reshape(x1.shape[0], x1.shape[1] // HALF, HALF)
    rstd = tl.rsqrt(sum_squares(squares, CFG)[:, :, None] / (2 * HALF) + norms.eps)
    rstd = tl.where(is_q_or_k, rstd.broadcast_to(squares.shape).reshape(x1.shape), 1.0)
    return x1 * rstd * gain1, x2 * rstd * gain2


@triton.jit(do_not_specialize=["m", "nodes"])
def _qkv_rope_cache_kernel(
    args: Struct, x_tma: Descriptor, w_tma: Descriptor, norms: Struct, cos: tl.tensor,
    sin: tl.tensor, cache: tl.tensor, lengths: tl.tensor, out: tl.tensor, m: Int, nodes: Int,
    strides: Struct, length_stride: Int,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, CFG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    HALF: tl.constexpr = CFG.pair_stride
    tile = tl.program_id(0)
    token, pair = tile_indices(tile, CFG)
    seq, node = (token.to(tl.int32) // nodes).to(tl.int64), token.to(tl.int32) % nodes
    head, dim = (pair // HALF)[None, :], (pair % HALF)[None, :]
    preloaded = prologue(args, tile, m, CFG, PDL)
    is_q_or_k = (token < m) & (head < HEADS + KV_HEADS)  # V gets the identity rotation
    c = tl.load(cos + token * HALF + dim, is_q_or_k, 1.0).to(tl.float32)
    s = tl.load(sin + token * HALF + dim, is_q_or_k, 0.0).to(tl.float32)
    slot = tl.load(lengths + seq * length_stride, token < m, 0) + node
    x1, x2 = gemm_tile_pairs(args, (x_tma, w_tma), preloaded, tile, m, CFG)
    if norms is not None:
        x1, x2 = _norm_heads(x1, x2, head, dim, norms, HEADS, KV_HEADS, CFG)
    x1, x2 = x1 * c - x2 * s, x2 * c + x1 * s

    if HEADS:
        offs, is_q = (token * HEADS + head) * (2 * HALF) + dim, (token < m) & (head < HEADS)
        tl.store(out + offs, x1, is_q)
        tl.store(out + offs + HALF, x2, is_q)
    kv = tl.maximum(head - HEADS, 0).to(tl.int64)
    offs = kv // KV_HEADS * strides[0] + kv % KV_HEADS * strides[2] + dim
    offs += seq * strides[1] + slot * strides[3]
    is_k_or_v = (token < m) & (head >= HEADS) & (head < HEADS + 2 * KV_HEADS)
    tl.store(cache + offs, x1, is_k_or_v)
    tl.store(cache + offs + HALF, x2, is_k_or_v)


def qkv_rope_cache(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    cos_sin: tuple[Tensor, Tensor],
    cache: Tensor,
    lengths: Tensor,
    qk_norms: tuple[Norm, Norm] | None = None,
) -> Tensor:
    (batch, nodes, _), half = x.shape, cos_sin[0].shape[-1]
    args, m, config = prepare_gemm(x, weight, bias, norm, pair_stride=half)
    norms = None
    if qk_norms:
        q_gain, k_gain = (n.weight.contiguous() for n in qk_norms if n.weight is not None)
        norms = HeadNorms(q_gain, k_gain, float(qk_norms[0].eps))
        if (config.block_n - config.idle_n) % (2 * half):  # whole heads would leave SMs idle
            qkv = x.new_empty(m, config.n)
            launch_linear(args, Epilogue(qkv, None, 0), m, replace(config, pair_stride=0))
            args, m, config = prepare_gemm(qkv, None, pair_stride=half)
    kv_heads, target = cache.shape[2], unit_stride(cache)
    heads = config.n // (2 * half) - 2 * kv_heads
    out = x.new_empty(batch, nodes, heads, 2 * half)
    launch_gemm(
        _qkv_rope_cache_kernel, (config.num_tiles(m),), args, norms,
        *(t.contiguous() for t in cos_sin), target, lengths, out if heads else None, m, nodes,
        target.stride()[:4], lengths.stride(0), heads, kv_heads, config=config,
    )  # fmt: skip
    if target is not cache:
        cache.copy_(target)
    return out
