"""The linear layer: a GEMM on any path, with the activation and the residual as its epilogue."""

from functools import partial
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.kernels.fused.common import (
    Descriptor,
    Int,
    OptionalScalar,
    Struct,
    as_rows,
    needs_grad,
)
from drafthead.kernels.fused.gemm.mainloop import (
    gemm_tile,
    gemm_tile_pairs,
    prologue,
    sum_squares,
    tile_indices,
)
from drafthead.kernels.fused.gemm.operands import GemmConfig, Operands, launch_gemm, prepare_gemm
from drafthead.kernels.fused.norm import rms_norm
from drafthead.kernels.fused.swiglu import silu_mul
from drafthead.kernels.modes import INVARIANT
from drafthead.kernels.quantization import Quantized, Weight, round_rows
from drafthead.kernels.structs import Norm
from drafthead.kernels.twins.gemm import ACTIVATIONS, dense_linear, rounds_inputs

MAX_FUSED_NORM_M = 256  # a larger GEMM does not fuse its norm, so it has no use for `squares`


class Epilogue(NamedTuple):
    out: Tensor
    residual: Tensor | None
    residual_stride: int
    squares: Tensor | None = None  # receives each tile's sum of squares, for the next norm


@triton.jit
def _linear_tile(
    args: Struct, tma: Struct, epilogue: Struct, tile: Int, m: Int,
    ACTIVATION: tl.constexpr, CFG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row, col = tile_indices(tile, CFG)
    width: tl.constexpr = CFG.pair_stride if CFG.pair_stride else CFG.n
    mask = (row < m) & (col[None, :] < width)
    preloaded = prologue(args, tile, m, CFG, PDL)
    if epilogue.residual is not None:
        residual = tl.load(epilogue.residual + row * epilogue.residual_stride + col[None, :], mask)
    if ACTIVATION == "swiglu":
        gate, up = gemm_tile_pairs(args, tma, preloaded, tile, m, CFG)
        y = gate * tl.sigmoid(gate) * up
    else:
        y = gemm_tile(args, tma, preloaded, tile, m, CFG)
    if ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    elif ACTIVATION == "relu":
        y = tl.where(y < 0, 0.0, y)
    elif ACTIVATION == "silu":
        y *= tl.sigmoid(y)
    if epilogue.residual is not None:
        y += residual.to(tl.float32)
    y = y.to(epilogue.out.dtype.element_ty)
    tl.store(epilogue.out + row * width + col[None, :], y, mask)
    if epilogue.squares is not None:
        y32 = tl.where(mask, y.to(tl.float32), 0.0)
        squares = sum_squares(y32 * y32, CFG)[:, None]
        tl.store(epilogue.squares + row * CFG.tiles_n + tile % CFG.tiles_n, squares, row < m)


@triton.jit(do_not_specialize=["m", "num_tiles"])
def _linear_kernel(
    args: Struct, x_tma: Descriptor, w_tma: Descriptor, epilogue: Struct, m: Int,
    num_tiles: OptionalScalar, ACTIVATION: tl.constexpr, CFG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One tile for each program. With `num_tiles`, a persistent kernel that loops over them."""
    if num_tiles is None:
        _linear_tile(args, (x_tma, w_tma), epilogue, tl.program_id(0), m, ACTIVATION, CFG, PDL)
    else:
        for tile in range(tl.program_id(0), num_tiles, tl.num_programs(0)):
            _linear_tile(args, (x_tma, w_tma), epilogue, tile, m, ACTIVATION, CFG, PDL)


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
    training = needs_grad(x, dense, bias, residual, norm.weight if norm else None)
    if training or torch.is_autocast_enabled(x.device.type) or not x.numel():
        layer = _checkpointed_linear if training and activation == "swiglu" else _unfused_linear
        y = layer(x, weight, bias, norm, activation, residual)
        return y if out is None else out.copy_(y)

    pair_stride = weight.shape[0] // 2 if activation == "swiglu" else 0
    args, m, config = prepare_gemm(x, weight, bias, norm, pair_stride, persistent=bool(max_blocks))
    shape, dtype = (*x.shape[:-1], pair_stride or config.n), (x if dense is None else dense).dtype
    rest = args.scales, bias, activation, residual, out
    if config.is_precomputed and all(part is None for part in rest):
        return args.x.view(shape)
    y = out if out is not None and out.is_contiguous() else x.new_empty(shape, dtype=dtype)
    residual = None if residual is None else as_rows(residual)
    epilogue = Epilogue(y, residual, 0 if residual is None else residual.stride(0))
    num_tiles = config.num_tiles(m)
    launch_gemm(
        _linear_kernel, (min(max_blocks or num_tiles, num_tiles),),
        args, epilogue, m, num_tiles if max_blocks else None, activation, config=config,
    )  # fmt: skip
    return y if out is None or y is out else out.copy_(y)


def add_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, residual: Tensor
) -> tuple[Tensor, Tensor | None]:
    rows = as_rows(residual)
    training = needs_grad(x, weight if isinstance(weight, Tensor) else None, bias, residual)
    wants_squares = INVARIANT or 1 < len(rows) <= MAX_FUSED_NORM_M  # a GEMV sums them for free
    if training or torch.is_autocast_enabled(x.device.type) or not wants_squares:
        return linear(x, weight, bias, residual=residual), None
    args, m, config = prepare_gemm(x, weight, bias)
    squares = x.new_empty(m, config.num_tiles(1), dtype=torch.float32)
    epilogue = Epilogue(residual.new_empty(residual.shape), rows, rows.stride(0), squares)
    launch_linear(args, epilogue, m, config)
    return epilogue.out, squares


def launch_linear(args: Operands, epilogue: Epilogue, m: int, config: GemmConfig) -> None:
    """A prepared GEMM, with no activation."""
    grid = (config.num_tiles(m),)
    launch_gemm(_linear_kernel, grid, args, epilogue, m, None, None, config=config)


def _unfused_linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    activation: str | None,
    residual: Tensor | None,
) -> Tensor:
    """The differentiable form: cuBLAS, between the norm's and the activation's own kernels."""
    x = x if norm is None else rms_norm(x, norm.weight, norm.eps)
    dense = weight.dequantize(x.dtype) if isinstance(weight, Quantized) else weight
    y = dense_linear(round_rows(x) if rounds_inputs(weight) else x, dense, bias)
    y = silu_mul(y) if activation == "swiglu" else ACTIVATIONS[activation](y)
    return y if residual is None else y + residual


# SwiGLU's input is the largest activation that a drafter would save for the backward pass.
_checkpointed_linear = partial(
    checkpoint, _unfused_linear, use_reentrant=False, preserve_rng_state=False
)
