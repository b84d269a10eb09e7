"""Loading a GEMM's tiles through TMA, Hopper's copy engine, from a descriptor of each operand.

TMA reads nothing outside a descriptor's shape, and gives zeros there. So it needs no masks.
"""

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from drafthead.kernels.fused.common import Int, Struct
from drafthead.kernels.fused.gemm.plans import Plan
from drafthead.kernels.fused.runtime.hardware import has_tma

ALIGNMENT = 16  # bytes, of each row


def can_load(x: Tensor, weight: Tensor, plan: Plan, pair_stride: int) -> bool:
    """A tile must not cross the end of a run of columns: all of them, or one side of the pairs."""
    run, used = _run_and_tile(len(weight), plan, pair_stride)
    is_readable = x.dtype == weight.dtype and _is_aligned(x) and _is_aligned(weight)
    return has_tma(x.device) and is_readable and run % used == 0


def descriptors(
    x: Tensor, weight: Tensor | None, plan: Plan, pair_stride: int
) -> tuple[TensorDescriptor | None, TensorDescriptor | None]:
    """Of x and the weight, or None for both where pointers load the tiles.

    They are two arguments of a kernel, since Triton 3.6 cannot pass a descriptor inside a tuple.
    """
    if weight is None or not plan.tma:
        return None, None
    (n, k), stride, halves = weight.shape, weight.stride(0), 2 if pair_stride else 1
    run, used = _run_and_tile(n, plan, pair_stride)
    # A tile's rows get an axis of their own, so that its idle columns lie outside the shape.
    shape, strides = [n // run, run // used, used, k], [run * stride, used * stride, stride, 1]
    block = [halves, 1, plan.block_n // halves, plan.block_k]
    x_tiles = TensorDescriptor.from_tensor(x, [plan.block_m, plan.block_k])
    return x_tiles, TensorDescriptor(weight, shape, strides, block)


def _run_and_tile(n: int, plan: Plan, pair_stride: int) -> tuple[int, int]:
    """The columns of a run, and how many of them a tile takes."""
    used = plan.block_n - plan.idle_n  # split-K's pass leaves the pairs to its epilogue
    return (pair_stride, used // 2) if pair_stride and plan.split_k == 1 else (n, used)


def _is_aligned(rows: Tensor) -> bool:
    row_bytes = rows.stride(0) * rows.element_size()
    return rows.stride(0) >= rows.shape[1] and not (rows.data_ptr() | row_bytes) % ALIGNMENT


@triton.jit
def load_tiles(tma: Struct, tile: Int, k: Int, CFG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """x [block_m, block_k] and the weight [block_n, block_k], whose pairs are in its two halves."""
    run: tl.constexpr = CFG.pair_stride if CFG.pair_stride else CFG.n
    halves: tl.constexpr = 2 if CFG.pair_stride else 1
    tiles_in_run: tl.constexpr = run * halves // (CFG.block_n - CFG.idle_n)
    column = tile % CFG.tiles_n
    w = tma[1].load([column // tiles_in_run * halves, column % tiles_in_run, 0, k])
    return tma[0].load([tile // CFG.tiles_n * CFG.block_m, k]), w.reshape(CFG.block_n, CFG.block_k)
