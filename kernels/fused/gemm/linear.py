"""The linear layer: a product by any path, with the activation and the residual as its epilogue."""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.kernels.fused.common import Int, OptionalScalar, Struct, as_rows, needs_grad
from drafthead.kernels.fused.gemm.mainloop import begin, pairs, place, product
from drafthead.kernels.fused.gemm.operands import prepare
from drafthead.kernels.fused.norm import rms_norm
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.swiglu import silu_mul
from drafthead.kernels.modes import INVARIANT
from drafthead.kernels.quantization import Quantized, Weight
from drafthead.kernels.structs import Norm
from drafthead.kernels.twins import gemm as twin

MOST_PREPARED = 256  # rows; a product of more does not take the norm into its kernel


class Ends(NamedTuple):
    """What the epilogue reads and writes."""

    out: Tensor
    residual: Tensor | None
    residual_stride: int
    squares: Tensor | None = None


@triton.jit
def _tile(
    o: Struct, ends: Struct, tile: Int, rows: Int, ACTIVATION: tl.constexpr, L: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, col = place(tile, L)
    width: tl.constexpr = L.half if L.half else L.width
    inside = (row < rows) & (col[None, :] < width)
    held = begin(o, tile, rows, L, PDL)
    if ends.residual is not None:
        added = tl.load(ends.residual + row * ends.residual_stride + col[None, :], inside)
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
    if ends.residual is not None:
        y += added.to(tl.float32)
    y = y.to(ends.out.dtype.element_ty)
    tl.store(ends.out + row * width + col[None, :], y, inside)
    if ends.squares is not None:
        across: tl.constexpr = (L.width + L.cols - 1) // L.cols
        wide = tl.where(inside, y.to(tl.float32), 0.0)
        total = tl.sum(wide * wide, 1, keep_dims=True)
        tl.store(ends.squares + row * across + tile % across, total, row < rows)


@triton.jit(do_not_specialize=["rows", "tiles"])
def _linear(
    o: Struct, ends: Struct, rows: Int, tiles: OptionalScalar, ACTIVATION: tl.constexpr,
    L: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """With `tiles` it is persistent: each program takes its turns among so many."""
    if tiles is None:
        _tile(o, ends, tl.program_id(0), rows, ACTIVATION, L, PDL)
    else:
        for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
            _tile(o, ends, tile, rows, ACTIVATION, L, PDL)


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
        layer = _recomputed if trained and activation == "swiglu" else _in_pieces
        y = layer(x, weight, bias, norm, activation, residual)
        return y if out is None else out.copy_(y)

    half = weight.shape[0] // 2 if activation == "swiglu" else 0
    operands, rows, layout = prepare(x, weight, bias, norm, half, persistent=bool(max_blocks))
    shape, dtype = (*x.shape[:-1], half or layout.width), (x if dense is None else dense).dtype
    finished = layout.path == "parts" and layout.splits == 1
    if finished and all(part is None for part in (bias, activation, residual, out)):
        return operands.x.view(shape)
    y = out if out is not None and out.is_contiguous() else x.new_empty(shape, dtype=dtype)
    added, tiles = None if residual is None else as_rows(residual), layout.tiles(rows)
    ends = Ends(y, added, 0 if added is None else added.stride(0))
    grid, turns = (min(max_blocks or tiles, tiles),), tiles if max_blocks else None
    launch(_linear, grid, operands, ends, rows, turns, activation, layout, **layout.options)
    return y if out is None or y is out else out.copy_(y)


def add_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, residual: Tensor
) -> tuple[Tensor, Tensor | None]:
    added = as_rows(residual)
    trained = needs_grad(x, weight if isinstance(weight, Tensor) else None, bias, residual)
    prepared = INVARIANT or 1 < len(added) <= MOST_PREPARED  # one row's norm costs nothing
    if trained or torch.is_autocast_enabled(x.device.type) or not prepared:
        return linear(x, weight, bias, residual=residual), None
    operands, rows, layout = prepare(x, weight, bias)
    squares = x.new_empty(rows, layout.tiles(1), dtype=torch.float32)
    ends = Ends(residual.new_empty(residual.shape), added, added.stride(0), squares)
    launch(
        _linear, (layout.tiles(rows),), operands, ends, rows, None, None, layout, **layout.options
    )
    return ends.out, squares


def _in_pieces(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    """cuBLAS between kernels that have gradients."""
    x = x if norm is None else rms_norm(x, norm.weight, norm.eps)
    y = twin.product(
        x, weight.dequantize(x.dtype) if isinstance(weight, Quantized) else weight, bias
    )
    y = silu_mul(y) if activation == "swiglu" else twin.ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


# A gate's input is the largest thing that a head would keep for its gradients.
_recomputed = partial(checkpoint, _in_pieces, use_reentrant=False, preserve_rng_state=False)
