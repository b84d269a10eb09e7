"""The linear layer: a product by any path, with the activation and the residual as its epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Bundle, Int, as_rows, needs_grad
from drafthead.kernels.fused.gate import silu_mul
from drafthead.kernels.fused.launch import launch
from drafthead.kernels.fused.norm import rms_norm
from drafthead.kernels.fused.operands import prepare
from drafthead.kernels.fused.product import begin, pairs, place, product
from drafthead.kernels.quantized import Quantized, Weight
from drafthead.kernels.structs import Norm
from drafthead.kernels.twins import linear as twin


@triton.jit
def _tile(
    o: Bundle, residual: tl.tensor, out: tl.tensor, tile: Int, rows: Int, residual_stride: Int,
    out_stride: Int, ACTIVATION: tl.constexpr, L: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    row, col = place(tile, L)
    inside = (row < rows) & (col[None, :] < (L.half if L.half else L.width))
    held = begin(o, tile, L, CHAINED)
    if residual is not None:
        added = tl.load(residual + row * residual_stride + col[None, :], inside)
    if ACTIVATION == "swiglu":
        gate, up = pairs(o, held, tile, rows, L)
        y = gate * tl.sigmoid(gate) * up
    else:
        y = product(o, held, tile, rows, L)
    if ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif ACTIVATION == "silu":
        y *= tl.sigmoid(y)
    if residual is not None:
        y += added.to(tl.float32)
    tl.store(out + row * out_stride + col[None, :], y, inside)


@triton.jit(do_not_specialize=["rows", "tiles"])
def _linear(
    o: Bundle, residual: tl.tensor, out: tl.tensor, rows: Int, residual_stride: Int,
    out_stride: Int, tiles: Int, ACTIVATION: tl.constexpr, L: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    """With `tiles` it is persistent: each program takes its turns among so many."""
    first = tl.program_id(0)
    if tiles is None:
        _tile(o, residual, out, first, rows, residual_stride, out_stride, ACTIVATION, L, CHAINED)
    else:
        for tile in range(first, tiles, tl.num_programs(0)):
            _tile(o, residual, out, tile, rows, residual_stride, out_stride, ACTIVATION, L, CHAINED)


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    max_blocks: int | None = None,
) -> Tensor:
    dense = weight if isinstance(weight, Tensor) else None
    trained = needs_grad(x, dense, bias, residual, norm.weight if norm else None)
    if trained or torch.is_autocast_enabled(x.device.type) or not x.numel():
        y = _in_pieces(x, weight, bias, norm, activation, residual)
        return y if out is None else out.copy_(y)

    half = weight.shape[0] // 2 if activation == "swiglu" else 0
    operands, rows, layout = prepare(x, weight, bias, norm, half, persistent=bool(max_blocks))
    shape, dtype = (*x.shape[:-1], half or layout.width), (x if dense is None else dense).dtype
    finished = layout.path == "parts" and layout.splits == 1
    if finished and all(part is None for part in (bias, activation, residual, out)):
        return operands.x.view(shape)
    y = out if out is not None and out.is_contiguous() else x.new_empty(shape, dtype=dtype)
    added, tiles = None if residual is None else as_rows(residual), layout.tiles(rows)
    launch(
        _linear, (min(max_blocks or tiles, tiles),), operands, added, y, rows,
        0 if added is None else added.stride(0), shape[-1], tiles if max_blocks else None,
        activation, layout, **layout.options,
    )  # fmt: skip
    return y if out is None or y is out else out.copy_(y)


def _in_pieces(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    """cuBLAS between kernels that have gradients."""
    x = x if norm is None else rms_norm(x, *norm)
    y = twin.product(
        x, weight.dequantize(x.dtype) if isinstance(weight, Quantized) else weight, bias
    )
    y = silu_mul(y) if activation == "swiglu" else twin.ACTIVATIONS[activation](y)
    return y if residual is None else y + residual
