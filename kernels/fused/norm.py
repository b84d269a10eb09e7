"""RMSNorm, forward and backward.

With r = rsqrt(mean(x²) + eps), n = x r, and g the gradient of the output:
    dx = r (g w - n mean(g w n)),  dw = sum over rows of g n
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, as_rows, needs_grad, next_pow2
from drafthead.kernels.fused.runtime.launch import launch, launch_plain
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.modes import INVARIANT

MANY_ROWS = 2048
BACKWARD_PROGRAMS = 512  # each writes a partial sum of dw


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_kernel(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, rows: Int, x_stride: Int, eps: float,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None].to(tl.int64)
    cols = tl.arange(0, BLOCK)[None, :]
    mask = (row < rows) & (cols < WIDTH)
    scale = 1.0 if weight is None else tl.load(weight + cols, cols < WIDTH).to(tl.float32)
    pdl_sync(PDL)
    value = tl.load(x + row * x_stride + cols, mask, 0.0).to(tl.float32)
    value *= tl.rsqrt(tl.sum(value * value, 1) / WIDTH + eps)[:, None]
    tl.store(out + row * WIDTH + cols, value * scale, mask)


@triton.jit(do_not_specialize=["rows"])
def _rms_norm_backward_kernel(
    x: tl.tensor, weight: tl.tensor, grad: tl.tensor, dx: tl.tensor, dw: tl.tensor, rows: Int,
    x_stride: Int, eps: float, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    cols = tl.arange(0, BLOCK)
    scale = tl.load(weight + cols, cols < WIDTH, 0.0).to(tl.float32)[None, :]
    dw_acc = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (start + tl.arange(0, ROWS))[:, None].to(tl.int64)
        offs, mask = row * WIDTH + cols[None, :], (row < rows) & (cols[None, :] < WIDTH)
        value = tl.load(x + row * x_stride + cols[None, :], mask, 0.0).to(tl.float32)
        g = tl.load(grad + offs, mask, 0.0).to(tl.float32)
        r = tl.rsqrt(tl.sum(value * value, 1) / WIDTH + eps)[:, None]
        normed = value * r
        dw_acc += g * normed
        result = r * (g * scale - normed * (tl.sum(g * scale * normed, 1) / WIDTH)[:, None])
        tl.store(dx + offs, result, mask)
    tl.store(dw + tl.program_id(0) * WIDTH + cols, tl.sum(dw_acc, 0), cols < WIDTH)


def _tile_options(width: int) -> dict[str, int]:
    """One program takes several narrow rows, such as attention heads."""
    block = next_pow2(width)
    rows = max(1024 // block, 1)
    return {
        "WIDTH": width,
        "ROWS": rows,
        "BLOCK": block,
        "num_warps": min(max(block // 512, 4), 16),
    }


def _forward(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    rows, out, options = as_rows(x), x.new_empty(x.shape), _tile_options(x.shape[-1])
    if len(rows) >= MANY_ROWS and options["BLOCK"] <= 1024 and not INVARIANT:
        options["ROWS"] *= 4  # narrow rows keep too few loads in flight
    grid = (triton.cdiv(len(rows), options["ROWS"]),)
    gain = None if weight is None else weight.contiguous()
    launch(_rms_norm_kernel, grid, rows, gain, out, len(rows), rows.stride(0), eps, **options)
    return out


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.eps = eps
        return _forward(x, weight, eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        rows, dx, options = as_rows(x), x.new_empty(x.shape), _tile_options(len(weight))
        programs = min(triton.cdiv(len(rows), options["ROWS"]), BACKWARD_PROGRAMS)
        dw = x.new_empty(programs, len(weight), dtype=torch.float32)
        launch_plain(
            _rms_norm_backward_kernel, (programs,),
            rows, weight.contiguous(), grad.contiguous(), dx, dw, len(rows), rows.stride(0),
            ctx.eps, **options,
        )  # fmt: skip
        return dx, dw.sum(0), None


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if needs_grad(x, weight):
        return _RMSNorm.apply(x, x.new_ones(x.shape[-1]) if weight is None else weight, eps)
    return _forward(x, weight, eps)
