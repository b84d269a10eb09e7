"""ReDrafter's ResBlock and RNN cell: GEMMs with the bias, SiLU and residual in the epilogue.

With z the pre-activation and g the gradient of the output:
    dz = g sigmoid(z) (1 + z (1 - sigmoid(z))),  dx = dz @ W (+ g),  dW = dz.T @ x,  db = sum(dz)
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, as_rows, compute_dtype, dot_precision, needs_grad
from drafthead.kernels.fused.gemm.linear import linear
from drafthead.kernels.fused.runtime.launch import launch, launch_plain
from drafthead.kernels.fused.runtime.pdl import pdl_sync


@triton.jit
def _accumulate(
    acc: tl.tensor, x: tl.tensor, w: tl.tensor, w_stride: Int,
    K: tl.constexpr, BLOCK_K: tl.constexpr, PRECISION: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """acc + x @ w, given pointers to the start of x's rows [M, 1] and of w's columns [1, N]."""
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        a = tl.load(x + k[None, :], k[None, :] < K, 0.0)
        b = tl.load(w + k[:, None] * w_stride, k[:, None] < K, 0.0)
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
    return acc


@triton.jit(do_not_specialize=["rows"])
def _gemm_silu_kernel(
    x: tl.tensor, w: tl.tensor, x2: tl.tensor, w2: tl.tensor, bias: tl.tensor,
    residual: tl.tensor, out: tl.tensor, pre_activation: tl.tensor,
    rows: Int, x_stride: Int, x2_stride: Int, residual_stride: Int, stride_n: Int, stride_k: Int,
    N: tl.constexpr, K: tl.constexpr, K2: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    tiles_n = tl.cdiv(N, BLOCK_N)  # consecutive programs share their rows of x in L2
    row = (tl.program_id(0) // tiles_n * BLOCK_M + tl.arange(0, BLOCK_M))[:, None].to(tl.int64)
    col = (tl.program_id(0) % tiles_n * BLOCK_N + tl.arange(0, BLOCK_N))[None, :]
    # Edge tiles wrap around, so that the loop needs no mask for them.
    wrapped_row, wrapped_col = row % rows, col % N
    mask = (row < rows) & (col < N)
    acc = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
    acc = _accumulate(
        acc, x + wrapped_row * x_stride, w + wrapped_col * stride_n, stride_k, K, BLOCK_K, PRECISION
    )
    if x2 is not None:
        acc = _accumulate(
            acc, x2 + wrapped_row * x2_stride, w2 + wrapped_col * K2, 1, K2, BLOCK_K, PRECISION
        )
    if bias is not None:
        acc += tl.load(bias + wrapped_col).to(tl.float32)
        if pre_activation is not None:
            tl.store(pre_activation + row * N + col, acc, mask)
        acc *= tl.sigmoid(acc)
    if residual is not None:
        acc += tl.load(residual + row * residual_stride + col, mask).to(tl.float32)
    tl.store(out + row * N + col, acc, mask)


def _tile_options(rows: int, dtype: torch.dtype) -> dict[str, int]:
    if dtype == torch.float32:
        m, n, k, warps, stages = 32, 64, 32, 4, 2
    elif rows <= 64:  # drafting: narrow tiles spread the weight over all the SMs
        m, n, k, warps, stages = 16, 16, 256, 4, 3
    else:
        m, n, k, warps, stages = 128, 128, 64, 8, 3
    return {"BLOCK_M": m, "BLOCK_N": n, "BLOCK_K": k, "num_warps": warps, "num_stages": stages}


def _gemm_silu(
    x: Tensor,
    w: Tensor,
    *,
    second: tuple[Tensor, Tensor] | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    pre_activation: Tensor | None = None,
) -> Tensor:
    """`silu(x @ w.T + x2 @ w2.T + bias) + residual`. Without a bias there is no SiLU."""
    x2, w2 = second or (None, None)
    out, options = x.new_empty(len(x), len(w)), _tile_options(len(x), x.dtype)
    grid = (triton.cdiv(len(x), options["BLOCK_M"]) * triton.cdiv(len(w), options["BLOCK_N"]),)
    launch(
        _gemm_silu_kernel, grid,
        x, w, x2, None if w2 is None else w2.contiguous(),
        None if bias is None else bias.contiguous(), residual, out, pre_activation,
        len(x), x.stride(0), 0 if x2 is None else x2.stride(0),
        0 if residual is None else residual.stride(0), *w.stride(),
        len(w), x.shape[1], 0 if x2 is None else x2.shape[1], dot_precision(x), **options,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _silu_backward_kernel(
    grad: tl.tensor, pre_activation: tl.tensor, out: tl.tensor, column_sums: tl.tensor,
    rows: Int, grad_stride: Int, N: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None].to(tl.int64)
    col = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    mask = (row < rows) & (col[None, :] < N)
    g = tl.load(grad + row * grad_stride + col[None, :], mask, 0.0).to(tl.float32)
    z = tl.load(pre_activation + row * N + col[None, :], mask, 0.0).to(tl.float32)
    gate = tl.sigmoid(z)
    dz = g * gate * (1 + z * (1 - gate))
    tl.store(out + row * N + col[None, :], dz, mask)
    tl.store(column_sums + tl.program_id(0) * N + col, tl.sum(dz, 0), col < N)


def _silu_backward(grad: Tensor, z: Tensor) -> tuple[Tensor, Tensor]:
    """Returns dz and db."""
    (rows, width), block_m, block_n = grad.shape, 32, 128
    grid = (triton.cdiv(rows, block_m), triton.cdiv(width, block_n))
    dz, sums = torch.empty_like(z), grad.new_empty(grid[0], width, dtype=torch.float32)
    args = (grad, z, dz, sums, rows, grad.stride(0), width, block_m, block_n)
    launch_plain(_silu_backward_kernel, grid, *args)
    return dz, sums.sum(0)


class _ResBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        z = x.new_empty(x.shape)
        ctx.save_for_backward(x, weight, z)
        return _gemm_silu(x, weight, bias=bias, residual=x, pre_activation=z)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        x, weight, z = ctx.saved_tensors
        grad = as_rows(grad)
        dz, db = _silu_backward(grad, z)
        return _gemm_silu(dz, weight.T, residual=grad), dz.T @ x, db


class _RnnCell(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, e: Tensor, s: Tensor, w: Tensor, u: Tensor, bias: Tensor) -> Tensor:
        z = e.new_empty(len(e), len(w))
        ctx.save_for_backward(e, s, w, u, z)
        return _gemm_silu(e, w, second=(s, u), bias=bias, pre_activation=z)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        e, s, w, u, z = ctx.saved_tensors
        dz, db = _silu_backward(as_rows(grad), z)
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
    return _gemm_silu(e, w, second=(s, u), bias=bias).view(state.shape)
