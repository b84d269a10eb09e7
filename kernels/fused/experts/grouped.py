"""The mixture for many tokens: group them by expert, run two grouped GEMMs, and sum.

The grid has room for the worst routing. A program finds its expert from the groups' sizes, or
exits, so an expert that no token chose is never read.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, Struct, as_rows, dot_precision, next_pow2
from drafthead.kernels.fused.experts.gemv import one_token
from drafthead.kernels.fused.experts.routing import Groups, Sizes, group_by_expert
from drafthead.kernels.fused.gemm.plans import INVARIANT_M
from drafthead.kernels.fused.norm import rms_norm
from drafthead.kernels.fused.runtime.hardware import has_wgmma, shared_memory
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync, pdl_wait
from drafthead.kernels.modes import INVARIANT
from drafthead.kernels.structs import Experts, Norm

SUM_BLOCK = 512


@dataclass(frozen=True)
class Plan:
    block_m: int  # tokens
    block_n: int  # rows of the weight; for SwiGLU, half are the gate's
    block_k: int
    num_warps: int
    num_stages: int


def choose_plan(x: Tensor, sizes: Sizes) -> Plan:
    """A tile holds twice an expert's mean number of tokens, so most experts are read once."""
    if x.dtype == torch.float32:
        return Plan(16, 64, 32, 4, 2)
    m = INVARIANT_M if INVARIANT else len(x)
    block_m = min(next_pow2(2 * m * sizes.top_k // sizes.routed, 16), 128)
    if block_m == 128 and has_wgmma(x.device):
        return Plan(128, 256, 64, 8, 4)
    block_m = min(block_m, 64)
    stages = min(shared_memory(x.device) // ((block_m + 128) * 64 * x.itemsize), 4)
    return Plan(block_m, 128, 64, 4, stages)


@triton.jit
def _find_tile(
    groups: Struct, tile: Int, SIZES: tl.constexpr, BLOCK_M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The expert of a tile of tokens, and where in its list that starts. A spare has no expert."""
    index = tl.arange(0, SIZES.padded_experts)
    tiles = tl.cdiv(tl.load(groups.counts + index, index < SIZES.experts, 0), BLOCK_M)
    is_before = tl.cumsum(tiles, 0) <= tile
    return tl.sum(is_before.to(tl.int32)), (tile - tl.sum(tl.where(is_before, tiles, 0))) * BLOCK_M


@triton.jit(do_not_specialize=["m"])
def _grouped_gemm_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, groups: Struct, squares: tl.tensor, m: Int,
    eps: float, N: tl.constexpr, K: tl.constexpr, SWIGLU: tl.constexpr, PARTIALS: tl.constexpr,
    SIZES: tl.constexpr, PLAN: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`out` [pairs, N]. With SWIGLU, x has a row for each token, and otherwise for each pair.

    The weight is the left operand, to enable WGMMA for an expert with few tokens.
    """
    BLOCK_M: tl.constexpr = PLAN.block_m
    BLOCK_N: tl.constexpr = PLAN.block_n // 2 if SWIGLU else PLAN.block_n
    tiles_n: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    col = tl.program_id(0) % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N)
    pdl_wait(PDL)
    expert, first = _find_tile(groups, tl.program_id(0) // tiles_n, SIZES, BLOCK_M)
    if expert >= SIZES.experts:
        return
    place = first + tl.arange(0, BLOCK_M)
    is_pair = place < tl.load(groups.counts + expert)
    pair = tl.load(groups.pairs + expert * m + place, is_pair, 0)
    row = (pair // SIZES.choices if SWIGLU else pair).to(tl.int64)
    k = tl.arange(0, PLAN.block_k)[None, :]
    x_tile = x + row[:, None] * K + k
    weight += expert.to(tl.int64) * (2 * N * K if SWIGLU else N * K)
    w_tile = weight + tl.minimum(col, N - 1)[:, None] * K + k

    acc, up = tl.zeros([BLOCK_N, BLOCK_M], tl.float32), tl.zeros([BLOCK_N, BLOCK_M], tl.float32)
    for start in range(0, K, PLAN.block_k):
        mask = (k < K - start) | (K % PLAN.block_k == 0)
        tokens = tl.load(x_tile + start, mask & is_pair[:, None], 0.0).T
        acc = tl.dot(tl.load(w_tile + start, mask, 0.0), tokens, acc, input_precision=PRECISION)
        if SWIGLU:
            w_up = tl.load(w_tile + N * K + start, mask, 0.0)
            up = tl.dot(w_up, tokens, up, input_precision=PRECISION)

    if SWIGLU:
        scale = tl.load(groups.gates + pair)
        if squares is not None:
            part = tl.arange(0, triton.next_power_of_2(PARTIALS))[None, :]
            partials = tl.load(squares + row[:, None] * PARTIALS + part, part < PARTIALS, 0.0)
            inverse_rms = tl.rsqrt(tl.sum(partials, 1) / K + eps)
            acc, scale = acc * inverse_rms[None, :], scale * inverse_rms
        acc = acc * tl.sigmoid(acc) * up * scale[None, :]
    out += pair.to(tl.int64)[None, :] * N + col[:, None]
    tl.store(out, acc, is_pair[None, :] & (col < N)[:, None])


@triton.jit
def _sum_kernel(
    parts: tl.tensor, x: tl.tensor, out: tl.tensor, squares: tl.tensor,
    SIZES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Adds a token's pairs to its residual in a fixed order, which atomics would not have."""
    token, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    col = block * BLOCK + tl.arange(0, BLOCK)
    mask = col < SIZES.hidden
    pdl_sync(PDL)
    total = tl.load(x + token * SIZES.hidden + col, mask, 0.0).to(tl.float32)
    for choice in tl.static_range(tl.constexpr(SIZES.choices)):
        pair = token * SIZES.choices + choice
        total += tl.load(parts + pair * SIZES.hidden + col, mask, 0.0).to(tl.float32)
    y = total.to(out.dtype.element_ty)
    tl.store(out + token * SIZES.hidden + col, y, mask)
    y = y.to(tl.float32)
    tl.store(squares + token * tl.num_programs(1) + block, tl.sum(y * y))


def _grouped_gemm(
    x: Tensor, weight: Tensor, groups: Groups, sizes: Sizes, plan: Plan, swiglu: Norm | None = None
) -> Tensor:
    """`swiglu` is the first GEMM's norm, which is applied already unless it has `squares`."""
    m, pairs, halves = groups.pairs.shape[1], len(groups.gates), 2 if swiglu else 1
    out = x.new_empty(pairs, weight.shape[1] // halves)
    squares, eps = (swiglu.squares, float(swiglu.eps)) if swiglu else (None, 0.0)
    most_experts = min(pairs, sizes.experts)  # each of which may end in a tile of one token
    tiles = most_experts + (pairs - most_experts) // plan.block_m
    launch(
        _grouped_gemm_kernel, (tiles * triton.cdiv(weight.shape[1], plan.block_n),),
        x, weight, out, groups, squares, m, eps, out.shape[1], x.shape[1], halves == 2,
        0 if squares is None else squares.shape[1], sizes, plan, dot_precision(x),
        num_warps=plan.num_warps, num_stages=plan.num_stages,
    )  # fmt: skip
    return out


def add_experts(
    x: Tensor, logits: Tensor, experts: Experts, norm: Norm
) -> tuple[Tensor, Tensor | None]:
    assert norm.weight is None, "the gain is folded into the experts"
    rows, logits, sizes = as_rows(x).contiguous(), as_rows(logits), Sizes.of(experts)
    if len(rows) == 1 and not INVARIANT:
        return one_token(rows, logits, experts, float(norm.eps)).view_as(x), None

    groups, plan = group_by_expert(logits, sizes), choose_plan(rows, sizes)
    inputs = rms_norm(rows, None, norm.eps) if norm.squares is None else rows
    inner = _grouped_gemm(inputs, experts.gate_up, groups, sizes, plan, swiglu=norm)
    parts = _grouped_gemm(inner, experts.down, groups, sizes, plan)
    grid = len(rows), triton.cdiv(sizes.hidden, SUM_BLOCK)
    out, squares = x.new_empty(x.shape), x.new_empty(grid, dtype=torch.float32)
    launch(_sum_kernel, grid, parts, rows, out, squares, sizes, SUM_BLOCK, num_warps=2)
    return out, squares
