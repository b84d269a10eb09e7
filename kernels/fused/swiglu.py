"""SwiGLU's activation, `silu(gate) * up`, forward and backward.

With s = sigmoid(gate), and g the gradient of the output:
    d gate = g up s (1 + gate (1 - s)),  d up = g gate s
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, as_rows, needs_grad
from drafthead.kernels.fused.runtime.launch import launch_plain

BLOCK = 1024


@triton.jit(do_not_specialize=["rows"])
def _silu_mul_kernel(
    gate_up: tl.tensor, grad: tl.tensor, out: tl.tensor, rows: Int, stride: Int,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The forward pass, or with `grad` the backward pass."""
    offs = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, col = offs // WIDTH, offs % WIDTH
    mask = row < rows
    gate = tl.load(gate_up + row * stride + col, mask).to(tl.float32)
    up = tl.load(gate_up + row * stride + WIDTH + col, mask).to(tl.float32)
    s = tl.sigmoid(gate)
    if grad is None:
        tl.store(out + offs, gate * s * up, mask)
    else:
        g = tl.load(grad + offs, mask).to(tl.float32)
        tl.store(out + row * 2 * WIDTH + col, g * up * s * (1 + gate * (1 - s)), mask)
        tl.store(out + row * 2 * WIDTH + WIDTH + col, g * gate * s, mask)


def _launch(gate_up: Tensor, grad: Tensor | None = None) -> Tensor:
    rows, width = as_rows(gate_up), gate_up.shape[-1] // 2
    out = rows.new_empty(*gate_up.shape[:-1], width if grad is None else 2 * width)
    grid = (triton.cdiv(len(rows) * width, BLOCK),)
    launch_plain(_silu_mul_kernel, grid, rows, grad, out, len(rows), rows.stride(0), width, BLOCK)
    return out


class _SiluMul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_up)
        return _launch(gate_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _launch(ctx.saved_tensors[0], grad.contiguous())


def silu_mul(gate_up: Tensor) -> Tensor:
    return _SiluMul.apply(gate_up) if needs_grad(gate_up) else _launch(gate_up)
