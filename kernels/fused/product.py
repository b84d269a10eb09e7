"""One tile of `norm(x) @ weight.T + bias`, by each path. The kernels add their own epilogues.

A norm whose gain is already in the weight is one factor for each row. That commutes with the
product, so it goes on the result, and nothing waits for the sum of squares.

A kernel calls `place` and `begin`, loads what its epilogue needs, then calls `product` or `pairs`.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels import quantized
from drafthead.kernels.fused import plans
from drafthead.kernels.fused.common import (
    Bundle,
    Int,
    as_rows,
    dot_precision,
    padded,
    sum_of_lanes,
    unit_stride,
)
from drafthead.kernels.fused.launch import LINE, launch, let_next_start, prefetch, wait
from drafthead.kernels.fused.norm import rms_norm
from drafthead.kernels.fused.plans import Plan
from drafthead.kernels.quantized import Quantized, Weight
from drafthead.kernels.structs import Norm

GROUP = tl.constexpr(quantized.GROUP)


class Operands(NamedTuple):
    x: Tensor  # or, on the path "parts", finished products [splits, rows, width] to add up
    weight: Tensor | None
    scales: Tensor | None
    bias: Tensor | None
    x_stride: int
    weight_stride: int
    eps: float | None  # of a norm


@dataclass(frozen=True)
class Layout(Plan):
    """A plan with all else that is fixed when its kernel is compiled."""

    width: int = 0
    inner: int = 0
    half: int = 0  # if not 0, column i goes with column i + half, in blocks of twice that
    rest: int = 0  # on the skinny path, a second piece of the inner axis, after `depth`
    int4: bool = False
    precision: str = "ieee"

    def tiles(self, rows: int) -> int:
        return triton.cdiv(rows, self.rows) * triton.cdiv(self.width, self.cols)

    @property
    def options(self) -> dict[str, int]:
        return {"num_warps": self.warps, "num_stages": self.stages}


@triton.jit
def place(tile: Int, L: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's rows [M, 1] and its columns; of pairs, the index of each pair."""
    across: tl.constexpr = (L.width + L.cols - 1) // L.cols
    count: tl.constexpr = L.cols // 2 if L.half else L.cols
    row = (tile // across * L.rows + tl.arange(0, L.rows))[:, None].to(tl.int64)
    return row, tile % across * count + tl.arange(0, count)


@triton.jit
def _columns(tile: Int, L: tl.constexpr) -> tl.tensor:
    """The rows of the weight that a tile reads, with the two of a pair side by side."""
    across: tl.constexpr = (L.width + L.cols - 1) // L.cols
    col = tile % across * L.cols + tl.arange(0, L.cols)
    if L.half:
        col = col // (2 * L.half) * (2 * L.half) + col // 2 % L.half + col % 2 * L.half
    return tl.minimum(col, L.width - 1).to(tl.int64)


@triton.jit
def _weights(
    o: Bundle, col: tl.tensor, start: Int, SIZE: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """[columns, SIZE]. Quantized ones come in x's dtype, without their scales."""
    at = (tl.arange(0, SIZE) + start)[None, :]
    w = tl.load(o.weight + col[:, None] * o.weight_stride + at, at < L.inner, 0.0)
    if o.scales is not None:
        w = w.to(o.x.dtype.element_ty)
    return w


@triton.jit
def _inputs(
    o: Bundle, row: tl.tensor, rows: Int, start: Int, SIZE: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    at = (tl.arange(0, SIZE) + start)[None, :]
    return tl.load(o.x + row * o.x_stride + at, (row < rows) & (at < L.inner), 0.0)


@triton.jit
def _squares(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) * x.to(tl.float32)


@triton.jit
def begin(o: Bundle, tile: Int, L: tl.constexpr, CHAINED: tl.constexpr) -> Bundle:
    """Fetch the first weights while the kernel ahead is still running, then wait for it."""
    if not L.late:
        let_next_start(CHAINED)
    col, first, second = _columns(tile, L), 0, 0
    if o.bias is not None:
        prefetch(o.bias + col, CHAINED)
    if L.ahead:
        line: tl.constexpr = LINE * 8 // o.weight.dtype.element_ty.primitive_bitwidth
        at = tl.arange(0, triton.next_power_of_2((L.ahead + line - 1) // line))[None, :] * line
        prefetch(o.weight + col[:, None] * o.weight_stride + tl.minimum(at, L.ahead - 1), CHAINED)
    if L.path == "matvec" or L.path == "skinny":
        first = _weights(o, col, 0, L.depth, L)
    if L.rest:
        second = _weights(o, col, L.depth, L.rest, L)
    wait(CHAINED)
    return first, second


@triton.jit
def _matvec(
    o: Bundle, held: Bundle, row: tl.tensor, rows: Int, col: tl.tensor, L: tl.constexpr
) -> Bundle:
    """One row, without the tensor cores."""
    x = _inputs(o, row, rows, 0, L.depth, L).to(tl.float32)
    acc, squares = held[0].to(tl.float32) * x, x * x
    for start in range(L.depth, L.inner, L.depth):
        w = _weights(o, col, start, L.depth, L)
        x = _inputs(o, row, rows, start, L.depth, L).to(tl.float32)
        acc += w.to(tl.float32) * x
        squares += x * x
    return tl.sum(acc, 1)[None, :], tl.sum(squares, 1)


@triton.jit
def _dot_by_warps(x: tl.tensor, w: tl.tensor, acc: tl.tensor, L: tl.constexpr) -> tl.tensor:
    share: tl.constexpr = x.shape[1] // L.warps
    x = x.to(w.dtype).reshape(L.rows, L.warps, share).permute(1, 0, 2)
    w = w.reshape(L.cols, L.warps, share).permute(1, 2, 0)
    return tl.dot(x, w, acc, input_precision=L.precision)


@triton.jit
def _skinny(o: Bundle, held: Bundle, row: tl.tensor, rows: Int, L: tl.constexpr) -> Bundle:
    """The whole inner axis at once, with a slice of it for each warp: no loop, and short chains."""
    x = _inputs(o, row, rows, 0, L.depth, L)
    if L.rest:
        x_rest = _inputs(o, row, rows, L.depth, L.rest, L)
    acc = _dot_by_warps(x, held[0], tl.full([L.warps, L.rows, L.cols], 0, tl.float32), L)
    squares = tl.sum(_squares(x), 1)
    if L.rest:
        acc = _dot_by_warps(x_rest, held[1], acc, L)
        squares += tl.sum(_squares(x_rest), 1)
    return sum_of_lanes(acc), squares


@triton.jit
def _tiled(
    o: Bundle, row: tl.tensor, rows: Int, col: tl.tensor, first: Int, COUNT: tl.constexpr,
    L: tl.constexpr,
) -> Bundle:  # fmt: skip
    """A pipelined loop over COUNT of the inner axis.

    The sums of squares are the diagonal of `x @ x.T`, which keeps x out of the registers.
    """
    acc = tl.full([L.cols, L.rows] if L.swap else [L.rows, L.cols], 0, tl.float32)
    if L.lanes:
        acc = tl.full([L.warps, L.rows, L.cols], 0, tl.float32)
    gram = tl.full([L.rows, L.rows if L.folds == 2 else L.depth], 0, tl.float32)
    for offset in range(0, COUNT, L.depth):
        w = _weights(o, col, first + offset, L.depth, L)
        x = _inputs(o, row, rows, first + offset, L.depth, L).to(w.dtype)
        if L.lanes:
            acc = _dot_by_warps(x, w, acc, L)
        elif L.swap:
            acc = tl.dot(w, x.T, acc, input_precision=L.precision)
        else:
            acc = tl.dot(x, w.T, acc, input_precision=L.precision)
        if o.eps is not None:
            if L.folds == 2:
                gram = tl.dot(x, x.T, gram, input_precision=L.precision)
            else:
                gram += _squares(x)
    if L.swap:
        acc = acc.T
    if L.lanes:
        acc = sum_of_lanes(acc)
    if L.folds == 2:
        gram = tl.where(tl.arange(0, L.rows)[:, None] == tl.arange(0, L.rows)[None, :], gram, 0.0)
    return acc, tl.sum(gram, 1)


@triton.jit
def _tiled_int4(
    o: Bundle, row: tl.tensor, rows: Int, col: tl.tensor, first: Int, COUNT: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Two groups a turn. A group's scale goes on its sum, which has far fewer numbers."""
    acc = tl.full([L.cols, L.rows], 0, tl.float32)
    groups: tl.constexpr = (L.inner + 2 * GROUP - 1) // (2 * GROUP) * 2
    for offset in range(0, COUNT, 2 * GROUP):
        start = first + offset
        at = (tl.arange(0, GROUP) + start // 2)[None, :]
        packed = tl.load(
            o.weight + col[:, None] * o.weight_stride + at, at < groups * GROUP // 2, 0
        )
        for high in tl.static_range(2):
            w = (packed >> 4 if high else packed << 4 >> 4).to(o.x.dtype.element_ty)
            x = _inputs(o, row, rows, start + high * GROUP, GROUP, L)
            group = tl.minimum(start // GROUP + high, groups - 1)
            scale = tl.load(o.scales + col * groups + group)[:, None]
            acc += tl.dot(w, x.T, input_precision=L.precision) * scale
    return acc.T


@triton.jit
def _sum_of_parts(
    o: Bundle, row: tl.tensor, rows: Int, col: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    inside = (row < rows) & (col < L.width)[None, :]
    acc = tl.load(o.x + row * o.x_stride + col[None, :], inside, 0.0).to(tl.float32)
    for split in tl.static_range(1, tl.constexpr(L.splits)):
        acc += tl.load(o.x + (split * rows + row) * o.x_stride + col[None, :], inside, 0.0)
    return _scaled_and_shifted(o, acc, col, L)


@triton.jit
def _scaled_and_shifted(o: Bundle, acc: tl.tensor, col: tl.tensor, L: tl.constexpr) -> tl.tensor:
    if o.scales is not None and not L.int4:
        acc *= tl.load(o.scales + col, col < L.width, 0.0)[None, :]
    if o.bias is not None:
        acc += tl.load(o.bias + col, col < L.width, 0.0).to(tl.float32)[None, :]
    return acc


@triton.jit
def product(o: Bundle, held: Bundle, tile: Int, rows: Int, L: tl.constexpr) -> tl.tensor:
    """The tile, in fp32."""
    row, own = place(tile, L)
    col = _columns(tile, L)
    if L.path == "parts":
        acc = _sum_of_parts(o, row, rows, own, L)
    else:
        if L.path == "matvec":
            acc, squares = _matvec(o, held, row, rows, col, L)
        elif L.path == "skinny":
            acc, squares = _skinny(o, held, row, rows, L)
        elif L.int4:
            acc = _tiled_int4(o, row, rows, col, 0, L.inner, L)
        else:
            acc, squares = _tiled(o, row, rows, col, 0, L.inner, L)
        if o.eps is not None:
            acc *= tl.rsqrt(squares / L.inner + o.eps)[:, None]
        acc = _scaled_and_shifted(o, acc, col, L)
    return acc


@triton.jit
def pairs(
    o: Bundle, held: Bundle, tile: Int, rows: Int, L: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The tile as the first and the second columns of its pairs."""
    if L.path == "parts":
        row, pair = place(tile, L)
        col = pair // L.half * (2 * L.half) + pair % L.half
        low, high = (
            _sum_of_parts(o, row, rows, col, L),
            _sum_of_parts(o, row, rows, col + L.half, L),
        )
    else:
        low, high = product(o, held, tile, rows, L).reshape(L.rows, L.cols // 2, 2).split()
    return low, high


@triton.jit(do_not_specialize=["rows"])
def _split_product(
    o: Bundle,
    parts: tl.tensor,
    rows: Int,
    SHARE: tl.constexpr,
    L: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    tile, split = tl.program_id(0), tl.program_id(1)
    row, col = place(tile, L)
    begin(o, tile, L, CHAINED)
    if L.int4:
        acc = _tiled_int4(o, row, rows, _columns(tile, L), split * SHARE, SHARE, L)
    else:
        acc, _ = _tiled(o, row, rows, _columns(tile, L), split * SHARE, SHARE, L)
    inside = (row < rows) & (col < L.width)[None, :]
    tl.store(parts + (split * rows + row) * L.width + col[None, :], acc, inside)


@cache
def _layout(plan: Plan, width: int, inner: int, half: int, int4: bool, precision: str) -> Layout:
    depth, rest = 2 * quantized.GROUP if int4 else plan.depth, 0
    if plan.path == "skinny":  # two powers of two cover most sizes with little padding
        depth = max(padded(inner + 1) // 2, 16 * plan.warps)
        rest = padded(inner - depth, 16 * plan.warps) if inner > depth else 0
    ahead = 0 if int4 or plan.splits > 1 else min(plan.ahead, inner)
    fields: dict[str, Any] = vars(plan) | {"depth": depth, "ahead": ahead}
    return Layout(
        **fields, width=width, inner=inner, half=half, rest=rest, int4=int4, precision=precision
    )


def prepare(
    x: Tensor,
    weight: Weight | None,
    bias: Tensor | None = None,
    norm: Norm | None = None,
    half: int = 0,
    least_cols: int = 1,
    persistent: bool = False,
) -> tuple[Operands, int, Layout]:
    """Choose a path, and launch whatever comes before the kernel with the epilogue.

    Without a weight, x is the finished product. Also returns the number of rows.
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
    width, int4 = len(values), kind == "int4"
    job = plans.Job(rows, width, inner, exact, kind, norm is not None, least_cols, persistent)
    plan = plans.choose(job)
    if norm is not None and (norm.weight is not None or not plan.folds or int4):
        x, norm = rms_norm(x, *norm), None
    if plan.path == "blas":
        dense = weight.dequantize(x.dtype) if isinstance(weight, Quantized) else weight
        return _parts((x.to(dense.dtype) @ dense.T)[None], None, bias, half)

    eps = None if norm is None else float(norm.eps)
    operands = Operands(x, values, scales, bias, x.stride(0), values.stride(0), eps)
    precision = "ieee" if exact else dot_precision(x)
    if plan.splits == 1:
        return operands, rows, _layout(plan, width, inner, half, int4, precision)
    layout = _layout(plan, width, inner, 0, int4, precision)
    parts = x.new_empty(plan.splits, rows, width, dtype=torch.float32)
    share = triton.cdiv(inner, plan.splits * layout.depth) * layout.depth
    grid = (layout.tiles(rows), plan.splits)
    launch(
        _split_product,
        grid,
        operands._replace(bias=None),
        parts,
        rows,
        share,
        layout,
        **layout.options,
    )
    return _parts(parts, None if int4 else scales, bias, half)


def _parts(
    parts: Tensor, scales: Tensor | None, bias: Tensor | None, half: int
) -> tuple[Operands, int, Layout]:
    splits, rows, width = parts.shape
    layout = _layout(plans.for_parts(rows, width, splits), width, 1, half, False, "ieee")
    return Operands(parts, None, scales, bias, parts.stride(1), 0, None), rows, layout


def _has_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 9)
