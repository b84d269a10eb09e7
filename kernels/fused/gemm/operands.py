"""The host's side of a matrix product: its path, and the launches before its epilogue's kernel."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from drafthead.kernels.fused.common import as_rows, next_pow2, unit_stride
from drafthead.kernels.fused.gemm import plans
from drafthead.kernels.fused.gemm.mainloop import split_product
from drafthead.kernels.fused.gemm.plans import Job, Plan
from drafthead.kernels.fused.norm import rms_norm
from drafthead.kernels.fused.runtime.hardware import shared_memory
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.quantization import GROUP, Quantized, Weight
from drafthead.kernels.structs import Norm


class Operands(NamedTuple):
    x: Tensor  # or, on the path "parts", finished products [splits, rows, width] to add up
    weight: Tensor | None
    scales: Tensor | None
    bias: Tensor | None
    x_stride: int
    weight_stride: int
    eps: float | None = None  # of a norm
    squares: Tensor | None = None


@dataclass(frozen=True)
class Layout(Plan):
    """A plan with all else that is fixed when its kernel is compiled."""

    width: int = 0
    inner: int = 0
    stored: int = 0  # the length of a row of the weight, in which int4 is packed and next_pow2
    half: int = 0  # if not 0, column i goes with column i + half, in blocks of twice that
    rest: int = 0  # on the skinny path, a second piece of the inner axis, after `depth`
    squares: int = 0  # parts in which the norm's sum is given
    int4: bool = False
    compiled: bool = False  # not interpreted, so it may use PTX
    precision: str = "ieee"  # left alone, Triton would round fp32 products to tf32

    def tiles(self, rows: int) -> int:
        return triton.cdiv(rows, self.rows) * triton.cdiv(self.width, self.cols)

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@cache
def _layout(plan: Plan, job: Job, half: int, squares: int, device: torch.device) -> Layout:
    inner, int4 = job.inner, job.quantized == "int4"
    depth, rest = 2 * GROUP if int4 and plan.path == "tiled" else max(plan.depth, 16), 0
    if plan.path == "skinny":  # two powers of two cover most sizes with little padding
        least = 16 * plan.warps
        depth = max(next_pow2(inner + 1) // 2, least)
        rest = next_pow2(inner - depth, least) if inner > depth else 0
    stored = triton.cdiv(inner, 2 * GROUP) * GROUP if int4 else inner
    stage_bytes = (plan.rows + plan.cols) * depth * (4 if job.exact else 2)
    fitted = replace(
        plan,
        depth=depth,
        stages=max(min(plan.stages, (shared_memory(device) - 8192) // stage_bytes), 1),
        ahead=0 if plan.splits > 1 else min(plan.ahead, stored),
    )
    precision = "ieee" if job.exact else "tf32"
    shape: dict[str, Any] = {"width": job.width, "inner": inner, "half": half, "rest": rest}
    shape |= {"stored": stored, "squares": squares, "int4": int4, "compiled": device.type == "cuda"}
    return Layout(**vars(fitted), **shape, precision=precision)


def prepare(
    x: Tensor,
    weight: Weight | None,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    half: int = 0,
    scored: bool = False,
    persistent: bool = False,
    noisy: bool = False,
) -> tuple[Operands, int, Layout]:
    """What the kernel with the epilogue takes; the number is that of the rows.

    Without a weight, x is the finished product.
    """
    x, bias = as_rows(x), None if bias is None else bias.contiguous()
    rows, inner = x.shape
    if weight is None:
        return _parts(x[None], None, bias, half)
    if isinstance(weight, Quantized) and weight.kind == "fp8" and not _has_fp8(x.device):
        weight = weight.dequantize(x.dtype)
    if isinstance(weight, Quantized):
        kind, values, scales = weight.kind, weight.values, weight.scales
    else:
        kind, values, scales = None, unit_stride(weight), None
    exact = torch.float32 in (x.dtype, values.dtype)
    job = Job(rows, len(values), inner, exact, kind, scored, persistent, noisy)
    plan, job = plans.choose(job), job._replace(rows=0)
    given = norm is not None and norm.squares is not None
    folds = plan.folds or (given and plan.path != "blas" and plan.splits == 1)
    if norm is not None and (norm.weight is not None or not folds or kind == "int4"):
        x, norm = rms_norm(x, norm.weight, norm.eps), None
    if plan.path == "blas":
        dense = weight.dequantize(x.dtype) if isinstance(weight, Quantized) else weight
        return _parts((x.to(dense.dtype) @ dense.T)[None], None, bias, half)

    eps, squares = (None, None) if norm is None else (float(norm.eps), norm.squares)
    operands = Operands(x, values, scales, bias, x.stride(0), values.stride(0), eps, squares)
    if plan.splits == 1:
        count = 0 if squares is None else squares.shape[1]
        return operands, rows, _layout(plan, job, half, count, x.device)
    layout = _layout(plan, job, 0, 0, x.device)
    parts = x.new_empty(plan.splits, rows, job.width, dtype=torch.float32)
    share = triton.cdiv(inner, plan.splits * layout.depth) * layout.depth
    grid, operands = (layout.tiles(rows), plan.splits), operands._replace(bias=None)
    launch(split_product, grid, operands, parts, rows, share, layout, **layout.options)
    return _parts(parts, None if layout.int4 else scales, bias, half)


def _parts(
    parts: Tensor, scales: Tensor | None, bias: Tensor | None, half: int
) -> tuple[Operands, int, Layout]:
    splits, rows, width = parts.shape
    layout = Layout(**vars(plans.for_parts(rows, width, splits)), width=width, half=half)
    return Operands(parts, None, scales, bias, parts.stride(1), 0), rows, layout


def _has_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)
