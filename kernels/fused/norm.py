"""RMSNorm, alone and after a residual sum.

With r = rsqrt(mean(x²) + eps), n = x r, and g the gradient of the output:
    dx = r (g w - n mean(g w n)),  dw = sum over rows of g n
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, as_rows, needs_grad, padded

BACKWARD_PROGRAMS = 512  # each sums its rows' part of dw


@triton.jit(do_not_specialize=["rows"])
def _forward(
    x: tl.tensor, residual: tl.tensor, weight: tl.tensor, out: tl.tensor, total: tl.tensor,
    rows: Int, x_stride: Int, residual_stride: Int, eps: float,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    cols = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (cols < WIDTH)
    scale = tl.load(weight + cols, cols < WIDTH).to(tl.float32)
    value = tl.load(x + row * x_stride + cols, inside, 0.0).to(tl.float32)
    if residual is not None:
        value += tl.load(residual + row * residual_stride + cols, inside, 0.0).to(tl.float32)
        rounded = value.to(total.dtype.element_ty)
        tl.store(total + row * WIDTH + cols, rounded, inside)
        value = rounded.to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value, 1) / WIDTH + eps)[:, None]
    tl.store(out + row * WIDTH + cols, value * scale, inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    x: tl.tensor, weight: tl.tensor, grad: tl.tensor, total_grad: tl.tensor,
    dx: tl.tensor, dw: tl.tensor, rows: Int, x_stride: Int, eps: float,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    cols = tl.arange(0, BLOCK)
    scale = tl.load(weight + cols, cols < WIDTH, 0.0).to(tl.float32)[None, :]
    weight_sum = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (start + tl.arange(0, ROWS))[:, None].to(tl.int64)
        at, inside = row * WIDTH + cols[None, :], (row < rows) & (cols[None, :] < WIDTH)
        value = tl.load(x + row * x_stride + cols[None, :], inside, 0.0).to(tl.float32)
        g = tl.load(grad + at, inside, 0.0).to(tl.float32)
        r = tl.rsqrt(tl.sum(value * value, 1) / WIDTH + eps)[:, None]
        normed = value * r
        weight_sum += g * normed
        result = r * (g * scale - normed * (tl.sum(g * scale * normed, 1) / WIDTH)[:, None])
        if total_grad is not None:
            result += tl.load(total_grad + at, inside, 0.0).to(tl.float32)
        tl.store(dx + at, result, inside)
    tl.store(dw + tl.program_id(0) * WIDTH + cols, tl.sum(weight_sum, 0), cols < WIDTH)


def _tiles(width: int) -> dict[str, int]:
    """Narrow rows, such as attention heads, share a program."""
    block = padded(width)
    rows = max(1024 // block, 1)
    return {
        "WIDTH": width,
        "ROWS": rows,
        "BLOCK": block,
        "num_warps": min(max(block // 512, 4), 16),
    }


def _norm(x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    rows, added = as_rows(x), None if residual is None else as_rows(residual)
    out = x.new_empty(x.shape, dtype=x.dtype if added is None else torch.result_type(x, added))
    total, tiles = x if added is None else torch.empty_like(out), _tiles(x.shape[-1])
    _forward[(triton.cdiv(len(rows), tiles["ROWS"]),)](
        rows, added, weight.contiguous(), out, total,
        len(rows), rows.stride(0), 0 if added is None else added.stride(0), eps, **tiles,
    )  # fmt: skip
    return out, total


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> Any:
        out, total = _norm(x, residual, weight, eps)
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.added = eps, residual is not None
        return (out, total) if ctx.added else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor, total_grad: Tensor | None = None) -> Any:
        total, weight = ctx.saved_tensors
        rows, dx, tiles = as_rows(total), total.new_empty(total.shape), _tiles(len(weight))
        programs = min(triton.cdiv(len(rows), tiles["ROWS"]), BACKWARD_PROGRAMS)
        dw = total.new_empty(programs, len(weight), dtype=torch.float32)
        _backward[(programs,)](
            rows, weight.contiguous(), grad.contiguous(),
            None if total_grad is None else total_grad.contiguous(),
            dx, dw, len(rows), rows.stride(0), ctx.eps, **tiles,
        )  # fmt: skip
        return dx, dx if ctx.added else None, dw.sum(0), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if needs_grad(x, weight):
        return _Norm.apply(x, None, weight, eps)
    return _norm(x, None, weight, eps)[0]


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return (_Norm.apply if needs_grad(x, residual, weight) else _norm)(x, residual, weight, eps)
