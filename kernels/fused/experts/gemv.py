"""One token through its experts, in two launches: routing and the sum are fused into the GEMVs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import next_pow2
from drafthead.kernels.fused.experts.routing import Sizes, choose_experts
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_wait
from drafthead.kernels.structs import Experts


class Tile(NamedTuple):
    block_n: int
    block_k: int
    num_warps: int


GATE_UP_TILE, DOWN_TILE = Tile(4, 2048, 4), Tile(4, 256, 4)


@triton.jit
def _gate_up_kernel(
    x: tl.tensor, logits: tl.tensor, weight: tl.tensor, inner: tl.tensor, ids: tl.tensor,
    eps: float, SIZES: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A few columns of one choice. Every program routes the token, to save a launch."""
    col, own = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N), tl.program_id(1)
    index = tl.arange(0, SIZES.padded_experts)[None, :]
    pdl_wait(PDL)
    choice, gates = choose_experts(tl.load(logits + index, index < SIZES.experts, 0.0), SIZES)
    expert = tl.max(tl.where(choice == own, index, 0))
    rows = expert.to(tl.int64) * 2 * SIZES.inner + tl.minimum(col, SIZES.inner - 1)
    gate_rows = weight + rows[:, None] * SIZES.hidden
    gate, up, squares = tl.zeros([BLOCK_N], tl.float32), tl.zeros([BLOCK_N], tl.float32), 0.0
    for start in tl.static_range(0, tl.constexpr(SIZES.hidden), BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, :]
        mask = k < SIZES.hidden
        w_gate = tl.load(gate_rows + k, mask, 0.0)
        w_up = tl.load(gate_rows + SIZES.inner * SIZES.hidden + k, mask, 0.0)
        values = tl.load(x + k, mask, 0.0).to(tl.float32)
        gate += tl.sum(w_gate.to(tl.float32) * values, 1)
        up += tl.sum(w_up.to(tl.float32) * values, 1)
        squares += tl.sum(values * values)
    scale = tl.rsqrt(squares / SIZES.hidden + eps)
    gate *= scale
    y = gate * tl.sigmoid(gate) * up * scale * tl.sum(tl.where(choice == own, gates, 0.0))
    tl.store(inner + own * SIZES.inner + col, y, col < SIZES.inner)
    if tl.program_id(0) == 0:
        tl.store(ids + own, expert)


@triton.jit
def _down_kernel(
    inner: tl.tensor, ids: tl.tensor, weight: tl.tensor, x: tl.tensor, out: tl.tensor,
    SIZES: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A few columns of the output, over all choices: a tile is [choices, columns, K]."""
    col = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    choice = tl.arange(0, SIZES.padded_choices)[:, None, None]
    pdl_wait(PDL)
    expert = tl.load(ids + choice, choice < SIZES.choices, 0).to(tl.int64)
    residual = tl.load(x + col, col < SIZES.hidden)
    rows = expert * SIZES.hidden + tl.minimum(col, SIZES.hidden - 1)[None, :, None]
    acc = tl.full([SIZES.padded_choices, BLOCK_N], 0, tl.float32)
    for start in tl.static_range(0, tl.constexpr(SIZES.inner), BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)[None, None, :]
        mask = (choice < SIZES.choices) & (k < SIZES.inner)
        w = tl.load(weight + rows * SIZES.inner + k, mask, 0.0)
        values = tl.load(inner + choice * SIZES.inner + k, mask, 0.0)
        acc += tl.sum(w.to(tl.float32) * values.to(tl.float32), 2)
    tl.store(out + col, tl.sum(acc, 0) + residual.to(tl.float32), col < SIZES.hidden)


def one_token(x: Tensor, logits: Tensor, experts: Experts, eps: float) -> Tensor:
    sizes, out = Sizes.of(experts), torch.empty_like(x)
    inner = x.new_empty(sizes.choices, sizes.inner)
    ids = x.new_empty(sizes.choices, dtype=torch.int32)
    block_n, block_k, warps = GATE_UP_TILE
    launch(
        _gate_up_kernel, (triton.cdiv(sizes.inner, block_n), sizes.choices),
        x, logits, experts.gate_up, inner, ids, eps, sizes,
        block_n, min(block_k, next_pow2(sizes.hidden)), num_warps=warps,
    )  # fmt: skip
    block_n, block_k, warps = DOWN_TILE
    launch(
        _down_kernel, (triton.cdiv(sizes.hidden, block_n),),
        inner, ids, experts.down, x, out, sizes,
        block_n, min(block_k, next_pow2(sizes.inner)), num_warps=warps,
    )  # fmt: skip
    return out
