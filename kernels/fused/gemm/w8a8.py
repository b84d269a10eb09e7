"""W8A8: a kernel rounds each input row to FP8, and PyTorch multiplies on the FP8 tensor cores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, OptionalScalar, next_pow2
from drafthead.kernels.fused.norm import rms_norm
from drafthead.kernels.fused.runtime.hardware import has_fp8
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.quantization import LEAST_MAX, QMAX, Quantized
from drafthead.kernels.structs import Norm

ALIGNMENT = 16  # of both of the weight's sizes


@triton.jit
def _quantize_rows_kernel(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, stride: Int, eps: OptionalScalar,
    QMAX: tl.constexpr, LEAST_MAX: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    value = tl.load(x + row * stride + col, col < WIDTH, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(value)), LEAST_MAX) / QMAX
    tl.store(values + row * WIDTH + col, value * (1 / scale), col < WIDTH)
    if eps is not None:
        scale *= tl.rsqrt(tl.sum(value * value) / WIDTH + eps)
    tl.store(scales + row, scale)


def quantize_rows(x: Tensor, eps: float | None = None) -> tuple[Tensor, Tensor]:
    """The FP8 values of x [M, K], and their scales [M, 1]. `eps` asks for an RMSNorm first."""
    rows, width = x.shape
    values = x.new_empty(rows, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, 1, dtype=torch.float32)
    launch(
        _quantize_rows_kernel, (rows,), x, values, scales, x.stride(0), eps, QMAX["fp8"], LEAST_MAX,
        width, num_warps=min(max(next_pow2(width) // 1024, 2), 16),
    )  # fmt: skip
    return values, scales


def can_multiply(x: Tensor, weight: Quantized) -> bool:
    is_aligned = not any(size % ALIGNMENT for size in weight.shape)
    return x.is_cuda and has_fp8(x.device) and is_aligned


def unscaled_product(x: Tensor, weight: Quantized, norm: Norm | None) -> tuple[Tensor, Tensor]:
    """The product of the FP8 values of `norm(x)` [M, K] and of the weight, and the rows' scales.

    The epilogue applies all scales. PyTorch's own GEMM with scales for each row is slower, and
    fails on some GPUs (pytorch/pytorch#147971, #177651 and #192707).
    """
    if norm is not None and norm.weight is not None:
        x, norm = rms_norm(x, norm.weight, norm.eps), None
    values, scales = quantize_rows(x, None if norm is None else float(norm.eps))
    one, dtype = scales.new_ones(()), torch.promote_types(x.dtype, torch.bfloat16)  # fp16 overflows
    y = torch._scaled_mm(values, weight.values.T, one, one, out_dtype=dtype, use_fast_accum=True)
    return y, scales
