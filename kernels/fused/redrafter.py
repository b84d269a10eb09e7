"""The ResBlock and the RNN cell: matrix products with bias, SiLU and residual in the epilogue.

With z the value before the SiLU and g the gradient of the output:
    dz = g sigmoid(z) (1 + z (1 - sigmoid(z))),  dx = dz @ W (+ g),  dW = dz.T @ x,  db = sum(dz)
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, as_rows, compute_dtype, dot_precision, needs_grad
from drafthead.kernels.fused.gemm.linear import linear
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync


@triton.jit
def _accumulate(
    acc: tl.tensor, x: tl.tensor, w: tl.tensor, w_stride: Int,
    INNER: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """acc + x @ w, given pointers to the start of x's rows [M, 1] and of w's columns [1, N]."""
    for start in range(0, INNER, BLOCK_K):
        inner = start + tl.arange(0, BLOCK_K)
        a = tl.load(x + inner[None, :], inner[None, :] < INNER, 0.0)
        b = tl.load(w + inner[:, None] * w_stride, inner[:, None] < INNER, 0.0)
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
    return acc


@triton.jit(do_not_specialize=["rows"])
def _dense(
    x: tl.tensor, w: tl.tensor, x2: tl.tensor, w2: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, out: tl.tensor, before_silu: tl.tensor,
    rows: Int, x_stride: Int, x2_stride: Int, residual_stride: Int, w_out: Int, w_in: Int,
    WIDTH: tl.constexpr, INNER: tl.constexpr, INNER2: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    tiles = tl.cdiv(WIDTH, BLOCK_N)  # neighbouring programs share their rows of x in the cache
    row = (tl.program_id(0) // tiles * BLOCK_M + tl.arange(0, BLOCK_M))[:, None].to(tl.int64)
    col = (tl.program_id(0) % tiles * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    # Edge tiles wrap around, so that the loop needs no mask for them.
    safe_row, safe_col = row % rows, col % WIDTH
    inside = (row < rows) & (col < WIDTH)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    acc = _accumulate(
        acc, x + safe_row * x_stride, w + safe_col * w_out, w_in, INNER, BLOCK_K, PRECISION
    )
    if x2 is not None:
        acc = _accumulate(
            acc, x2 + safe_row * x2_stride, w2 + safe_col * INNER2, 1, INNER2, BLOCK_K, PRECISION
        )
    if bias is not None:
        acc += tl.load(bias + safe_col).to(tl.float32)
        if before_silu is not None:
            tl.store(before_silu + row * WIDTH + col, acc, inside)
        acc *= tl.sigmoid(acc)
    if residual is not None:
        acc += tl.load(residual + row * residual_stride + col, inside).to(tl.float32)
    tl.store(out + row * WIDTH + col, acc, inside)


def _tiles(rows: int, dtype: torch.dtype) -> dict[str, int]:
    if dtype == torch.float32:
        m, n, k, warps, stages = 32, 64, 32, 4, 2
    elif rows <= 64:  # drafting: narrow tiles spread the weight over the whole GPU
        m, n, k, warps, stages = 16, 16, 256, 4, 3
    else:
        m, n, k, warps, stages = 128, 128, 64, 8, 3
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages}


def _product(
    x: Tensor,
    w: Tensor,
    *,
    second: tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    before_silu: Tensor | None = None,
) -> Tensor:
    """`x @ w.T`, plus a second such product; with a bias, the SiLU of that; plus the residual."""
    x2, w2 = second or (None, None)
    out, tiles = x.new_empty(len(x), len(w)), _tiles(len(x), x.dtype)
    grid = (triton.cdiv(len(x), tiles["BLOCK_M"]) * triton.cdiv(len(w), tiles["BLOCK_N"]),)
    launch(
        _dense, grid,
        x, w, x2, None if w2 is None else w2.contiguous(),
        None if bias is None else bias.contiguous(), residual, out, before_silu,
        len(x), x.stride(0), 0 if x2 is None else x2.stride(0),
        0 if residual is None else residual.stride(0), *w.stride(),
        len(w), x.shape[1], 0 if x2 is None else x2.shape[1], dot_precision(x), **tiles,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _silu_backward(
    grad: tl.tensor, before_silu: tl.tensor, out: tl.tensor, column_sums: tl.tensor,
    rows: Int, grad_stride: Int, WIDTH: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None].to(tl.int64)
    col = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    inside = (row < rows) & (col[None, :] < WIDTH)
    g = tl.load(grad + row * grad_stride + col[None, :], inside, 0.0).to(tl.float32)
    z = tl.load(before_silu + row * WIDTH + col[None, :], inside, 0.0).to(tl.float32)
    gate = tl.sigmoid(z)
    dz = g * gate * (1 + z * (1 - gate))
    tl.store(out + row * WIDTH + col[None, :], dz, inside)
    tl.store(column_sums + tl.program_id(0) * WIDTH + col, tl.sum(dz, 0), col < WIDTH)


def _through_silu(grad: Tensor, before_silu: Tensor) -> tuple[Tensor, Tensor]:
    """dz and db."""
    (rows, width), block_m, block_n = grad.shape, 32, 128
    grid = (triton.cdiv(rows, block_m), triton.cdiv(width, block_n))
    dz, sums = torch.empty_like(before_silu), grad.new_empty(grid[0], width, dtype=torch.float32)
    _silu_backward[grid](grad, before_silu, dz, sums, rows, grad.stride(0), width, block_m, block_n)
    return dz, sums.sum(0)


class _ResBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        z = x.new_empty(x.shape)
        ctx.save_for_backward(x, weight, z)
        return _product(x, weight, bias=bias, residual=x, before_silu=z)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, weight, z = ctx.saved_tensors
        grad = as_rows(grad)
        dz, db = _through_silu(grad, z)
        return _product(dz, weight.T, residual=grad), dz.T @ x, db


class _RnnCell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, e: Tensor, s: Tensor, w: Tensor, u: Tensor, bias: Tensor) -> Tensor:
        z = e.new_empty(len(e), len(w))
        ctx.save_for_backward(e, s, w, u, z)
        return _product(e, w, second=(s, u), bias=bias, before_silu=z)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        e, s, w, u, z = ctx.saved_tensors
        dz, db = _through_silu(as_rows(grad), z)
        de = dz @ w if ctx.needs_input_grad[0] else None
        ds = dz @ u if ctx.needs_input_grad[1] else None
        return de, ds, dz.T @ e, dz.T @ s, db


def res_block(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    dtype = compute_dtype(x)
    rows, weight = as_rows(x.to(dtype)), weight.to(dtype)
    if needs_grad(rows, weight, bias):
        return _ResBlock.apply(rows, weight, bias).view(x.shape)
    return linear(rows, weight, bias.to(dtype), activation="silu", residual=rows).view(x.shape)


def rnn_cell(embeddings: Tensor, state: Tensor, w: Tensor, u: Tensor, bias: Tensor) -> Tensor:
    dtype = compute_dtype(state)
    e, s, w, u = as_rows(embeddings.to(dtype)), as_rows(state.to(dtype)), w.to(dtype), u.to(dtype)
    if needs_grad(e, s, w, u, bias):
        return _RnnCell.apply(e, s, w, u, bias).view(state.shape)
    return _product(e, w, second=(s, u), bias=bias).view(state.shape)
