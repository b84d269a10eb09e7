"""The main loops: one output tile of `norm(x) @ weight.T + bias`. Kernels add their own epilogues.

An RMSNorm whose gain is folded into the weight is one factor for each row. It commutes with the
matmul, so it is applied to the result and nothing waits for the sum of squares. The kernel that
wrote x may have left partial sums of squares.

A kernel calls `tile_indices` and `prologue`, loads what its epilogue needs, then calls `gemm_tile`
or `gemm_tile_pairs`. `args` is an `Operands` and `CFG` a `GemmConfig`, both from operands.py.
`tma` is the two results of `tma.descriptors`.
"""

import triton
import triton.language as tl

from drafthead.kernels.fused.common import Descriptor, Int, Struct, sum_over_warps
from drafthead.kernels.fused.gemm.int4 import GROUP_SIZE, unpack_int4
from drafthead.kernels.fused.gemm.packed_gemv import load_packed, packed_gemv
from drafthead.kernels.fused.gemm.tma import load_tiles
from drafthead.kernels.fused.runtime.pdl import (
    CACHE_LINE_BYTES,
    pdl_launch_dependents,
    pdl_wait,
    prefetch_l2,
)

STAGGER = tl.constexpr(16)  # the blocks of K at which a staggered loop may start


@triton.jit
def tile_indices(tile: Int, CFG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's rows [block_m, 1] and output columns. Where columns are paired, the pairs."""
    group: tl.constexpr = 2 if CFG.pair_stride else 1
    row = (tile // CFG.tiles_n * CFG.block_m + tl.arange(0, CFG.block_m))[:, None].to(tl.int64)
    lane, used = tl.arange(0, CFG.block_n // group), (CFG.block_n - CFG.idle_n) // group
    col = tile % CFG.tiles_n * used + lane
    if CFG.idle_n:  # past the end, which every epilogue masks
        col += tl.where(lane < used, 0, CFG.n)
    return row, col


@triton.jit
def _weight_rows(tile: Int, CFG: tl.constexpr) -> tl.tensor:
    """The weight rows that a tile reads, with the two of each pair adjacent."""
    stride: tl.constexpr = CFG.pair_stride
    col = tile % CFG.tiles_n * (CFG.block_n - CFG.idle_n) + tl.arange(0, CFG.block_n)
    if stride:
        col = col // (2 * stride) * (2 * stride) + col // 2 % stride + col % 2 * stride
    return tl.minimum(col, CFG.n - 1).to(tl.int64)


@triton.jit
def _load_weight(
    args: Struct, col: tl.tensor, start: Int, SIZE: tl.constexpr, CFG: tl.constexpr
) -> tl.tensor:
    """[block_n, SIZE]. The row scales of int8 and fp8 are applied after the loop."""
    k = tl.arange(0, SIZE)
    if CFG.path == "gemv":  # eight elements a thread, as for x, so that the two layouts match
        k = tl.max_contiguous(k, 8)
    k = (k + start)[None, :]
    mask = k < CFG.k
    if CFG.idle_n:
        mask &= tl.arange(0, CFG.block_n)[:, None] < CFG.block_n - CFG.idle_n
    w = tl.load(args.weight + col[:, None] * args.weight_stride + k, mask, 0.0)
    if args.scales is not None and CFG.path != "gemv":
        w = w.to(args.x.dtype.element_ty)
    return w


@triton.jit
def _load_x(
    args: Struct, row: tl.tensor, m: Int, start: Int, SIZE: tl.constexpr, CFG: tl.constexpr
) -> tl.tensor:
    k = (tl.arange(0, SIZE) + start)[None, :]
    return tl.load(args.x + row * args.x_stride + k, (row < m) & (k < CFG.k), 0.0)


@triton.jit
def _square(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) * x.to(tl.float32)


@triton.jit
def sum_squares(squares: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """Over the last axis."""
    return tl.sum(squares.to(tl.float64 if CFG.exact_norm else tl.float32), -1).to(tl.float32)


@triton.jit
def prologue(
    args: Struct, tile: Int, m: Int, CFG: tl.constexpr, PDL: tl.constexpr, k_start: Int = 0
) -> Struct:
    """Load the first weights while the previous kernel still runs, then wait for it.

    Returns what was preloaded: the first weight block, the skinny path's tail block, and the
    partial sums of squares. Each is 0 where there is none.
    """
    if CFG.early_launch:
        pdl_launch_dependents(PDL)
    col, first, tail, squares = _weight_rows(tile, CFG), 0, 0, 0
    if args.bias is not None:
        prefetch_l2(args.bias + col, PDL)
    if CFG.prefetch_k:
        line: tl.constexpr = CACHE_LINE_BYTES * 8 // args.weight.dtype.element_ty.primitive_bitwidth
        lines: tl.constexpr = triton.next_power_of_2((CFG.prefetch_k + line - 1) // line)
        k = k_start + tl.minimum(tl.arange(0, lines)[None, :] * line, CFG.prefetch_k - 1)
        if CFG.stagger:  # unlike the loop, this may run on into another split's weights
            k += tl.program_id(0) % STAGGER * CFG.block_k
        row_start = args.weight + col[:, None] * args.weight_stride
        prefetch_l2(row_start + tl.minimum(k, CFG.packed_k - 1), PDL)
    if CFG.path == "gemv" or CFG.path == "skinny":
        first = _load_weight(args, col, 0, CFG.block_k, CFG)
    if CFG.path == "packed_gemv":
        first = load_packed(args, col, 0, CFG)
    if CFG.tail_k:
        tail = _load_weight(args, col, CFG.block_k, CFG.tail_k, CFG)
    pdl_wait(PDL)
    if args.squares is not None:
        count: tl.constexpr = CFG.norm_partials
        row = tile_indices(tile, CFG)[0]
        part = tl.arange(0, triton.next_power_of_2(count))[None, :]
        squares = tl.load(args.squares + row * count + part, (row < m) & (part < count), 0.0)
    return first, tail, squares


@triton.jit
def _gemv(
    args: Struct, preloaded: Struct, row: tl.tensor, m: Int, col: tl.tensor, CFG: tl.constexpr
) -> Struct:
    """M = 1, without tensor cores. Like the other loops, it also returns x's sum of squares."""
    x = _load_x(args, row, m, 0, CFG.block_k, CFG).to(tl.float32)
    acc, squares = preloaded[0].to(tl.float32) * x, x * x
    for start in range(CFG.block_k, CFG.k, CFG.block_k):
        w = _load_weight(args, col, start, CFG.block_k, CFG)
        x = _load_x(args, row, m, start, CFG.block_k, CFG).to(tl.float32)
        acc += w.to(tl.float32) * x
        squares += x * x
    return tl.sum(acc, 1)[None, :], tl.sum(squares, 1)


@triton.jit
def _sliced_k_dot(x: tl.tensor, w: tl.tensor, acc: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """A batched dot in which each warp takes one slice of K: acc is [warps, block_m, block_n]."""
    slice_k: tl.constexpr = x.shape[1] // CFG.num_warps
    x = x.to(w.dtype).reshape(CFG.block_m, CFG.num_warps, slice_k).permute(1, 0, 2)
    w = w.reshape(CFG.block_n, CFG.num_warps, slice_k).permute(1, 2, 0)
    return tl.dot(x, w, acc, input_precision=CFG.precision)


@triton.jit
def _skinny_gemm(
    args: Struct, preloaded: Struct, row: tl.tensor, m: Int, CFG: tl.constexpr
) -> Struct:
    """All of K at once, sliced over the warps: no loop, and short dependency chains."""
    x = _load_x(args, row, m, 0, CFG.block_k, CFG)
    if CFG.tail_k:
        x_tail = _load_x(args, row, m, CFG.block_k, CFG.tail_k, CFG)
    acc = tl.full([CFG.num_warps, CFG.block_m, CFG.block_n], 0, tl.float32)
    acc = _sliced_k_dot(x, preloaded[0], acc, CFG)
    squares = tl.sum(_square(x), 1)
    if CFG.tail_k:
        acc = _sliced_k_dot(x_tail, preloaded[1], acc, CFG)
        squares += tl.sum(_square(x_tail), 1)
    return sum_over_warps(acc), squares


@triton.jit
def _tiled_gemm(
    args: Struct, tma: Struct, tile: Int, m: Int, k_start: Int, K: tl.constexpr, CFG: tl.constexpr
) -> Struct:  # fmt: skip
    """A software-pipelined loop over K elements from `k_start` on.

    The sums of squares are the diagonal of `x @ x.T`, which keeps x out of the registers.
    """
    BLOCK_M: tl.constexpr = CFG.block_m
    BLOCK_N: tl.constexpr = CFG.block_n
    row, col = tile_indices(tile, CFG)[0], _weight_rows(tile, CFG)
    acc = tl.full([BLOCK_N, BLOCK_M] if CFG.swap_ab else [BLOCK_M, BLOCK_N], 0, tl.float32)
    if CFG.sliced_k:
        acc = tl.full([CFG.num_warps, BLOCK_M, BLOCK_N], 0, tl.float32)
    gram = tl.full([BLOCK_M, BLOCK_M], 0, tl.float32)
    for place in range(0, K, CFG.block_k):
        offset = place
        if CFG.stagger:  # in whole blocks, or the compiler would not see that the loads are aligned
            blocks: tl.constexpr = (K + CFG.block_k - 1) // CFG.block_k
            offset = (place // CFG.block_k + tl.program_id(0) % STAGGER) % blocks * CFG.block_k
        if tma[0] is None:
            w = _load_weight(args, col, k_start + offset, CFG.block_k, CFG)
            x = _load_x(args, row, m, k_start + offset, CFG.block_k, CFG).to(w.dtype)
        else:
            x, w = load_tiles(tma, tile, k_start + offset, CFG)
        if CFG.sliced_k:
            acc = _sliced_k_dot(x, w, acc, CFG)
        elif CFG.swap_ab:
            acc = tl.dot(w, x.T, acc, input_precision=CFG.precision)
        else:
            acc = tl.dot(x, w.T, acc, input_precision=CFG.precision)
        if args.eps is not None and args.squares is None:
            gram = tl.dot(x, x.T, gram, input_precision=CFG.precision)
    if CFG.swap_ab:
        acc = acc.T
    if CFG.sliced_k:
        acc = sum_over_warps(acc)
    if tma[0] is not None and CFG.pair_stride:  # make the two of each pair adjacent
        acc = acc.reshape(BLOCK_M, 2, BLOCK_N // 2).permute(0, 2, 1).reshape(BLOCK_M, BLOCK_N)
    diagonal = tl.arange(0, BLOCK_M)[:, None] == tl.arange(0, BLOCK_M)[None, :]
    return acc, tl.sum(tl.where(diagonal, gram, 0.0), 1)


@triton.jit
def _tiled_gemm_int4(
    args: Struct, row: tl.tensor, m: Int, col: tl.tensor, k_start: Int, K: tl.constexpr,
    CFG: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The same loop with one dot for each quantization group, whose scale goes on the result."""
    group_pairs: tl.constexpr = CFG.packed_k // GROUP_SIZE  # two groups share their bytes
    BLOCK_M: tl.constexpr = CFG.block_m
    BLOCK_N: tl.constexpr = CFG.block_n
    acc = tl.full([BLOCK_N, BLOCK_M] if CFG.swap_ab else [BLOCK_M, BLOCK_N], 0, tl.float32)
    for offset in tl.range(0, K, 2 * GROUP_SIZE, num_stages=CFG.num_stages):
        pair = (k_start + offset) // (2 * GROUP_SIZE)
        clamped = tl.minimum(pair, group_pairs - 1)  # past the end, x is 0
        offs = col[:, None] * args.weight_stride + clamped * GROUP_SIZE
        packed = tl.load(args.weight + (offs + tl.arange(0, GROUP_SIZE)[None, :]))
        for high in tl.static_range(2):
            x = _load_x(args, row, m, (2 * pair + high) * GROUP_SIZE, GROUP_SIZE, CFG)
            scale = tl.load(args.scales + (col * group_pairs + clamped) * 2 + high)
            w = unpack_int4(packed, high, x.dtype, CFG.use_ptx)
            if CFG.swap_ab:
                acc += tl.dot(w, x.T, input_precision=CFG.precision) * scale[:, None]
            else:
                acc += tl.dot(x, w.T, input_precision=CFG.precision) * scale[None, :]
    return acc.T if CFG.swap_ab else acc


@triton.jit
def _sum_partials(
    args: Struct, preloaded: Struct, row: tl.tensor, m: Int, col: tl.tensor, CFG: tl.constexpr
) -> tl.tensor:
    """The "epilogue" path: x holds cuBLAS's result, or the partial results of split-K."""
    mask = (row < m) & (col < CFG.n)[None, :]
    acc = tl.load(args.x + row * args.x_stride + col[None, :], mask, 0.0).to(tl.float32)
    for split in tl.static_range(1, tl.constexpr(CFG.split_k)):
        acc += tl.load(args.x + (split * m + row) * args.x_stride + col[None, :], mask, 0.0)
    if args.row_scales is not None:
        acc *= tl.load(args.row_scales + row, row < m, 0.0)
    return _finish(args, preloaded, acc, 0, col, CFG)


@triton.jit
def _finish(
    args: Struct, preloaded: Struct, acc: tl.tensor, squares: tl.tensor, col: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Apply the norm's factor, the weight's row scales and the bias."""
    if args.squares is not None:
        acc *= tl.rsqrt(sum_squares(preloaded[2], CFG) / CFG.k + args.eps)[:, None]
    elif args.eps is not None:
        acc *= tl.rsqrt(squares / CFG.k + args.eps)[:, None]
    if args.scales is not None and not CFG.int4:
        acc *= tl.load(args.scales + col, col < CFG.n, 0.0)[None, :]
    if args.bias is not None:
        acc += tl.load(args.bias + col, col < CFG.n, 0.0).to(tl.float32)[None, :]
    return acc


@triton.jit
def gemm_tile(
    args: Struct, tma: Struct, preloaded: Struct, tile: Int, m: Int, CFG: tl.constexpr
) -> tl.tensor:
    """The output tile, in fp32."""
    row, out_col = tile_indices(tile, CFG)
    col = _weight_rows(tile, CFG)
    if CFG.path == "epilogue":
        acc = _sum_partials(args, preloaded, row, m, out_col, CFG)
    else:
        if CFG.path == "gemv":
            acc, squares = _gemv(args, preloaded, row, m, col, CFG)
        elif CFG.path == "packed_gemv":
            acc, squares = packed_gemv(args, preloaded[0], row, m, col, CFG)
        elif CFG.path == "skinny":
            acc, squares = _skinny_gemm(args, preloaded, row, m, CFG)
        elif CFG.int4:
            acc, squares = _tiled_gemm_int4(args, row, m, col, 0, CFG.k, CFG), 0
        else:
            acc, squares = _tiled_gemm(args, tma, tile, m, 0, CFG.k, CFG)
        acc = _finish(args, preloaded, acc, squares, col, CFG)
    return acc


@triton.jit
def gemm_tile_pairs(
    args: Struct, tma: Struct, preloaded: Struct, tile: Int, m: Int, CFG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The output tile as the two halves of its column pairs: gate and up, or RoPE's halves."""
    if CFG.path == "epilogue":
        row, pair = tile_indices(tile, CFG)
        col = pair // CFG.pair_stride * (2 * CFG.pair_stride) + pair % CFG.pair_stride
        first = _sum_partials(args, preloaded, row, m, col, CFG)
        second = _sum_partials(args, preloaded, row, m, col + CFG.pair_stride, CFG)
    else:
        acc = gemm_tile(args, tma, preloaded, tile, m, CFG)
        first, second = acc.reshape(CFG.block_m, CFG.block_n // 2, 2).split()
    return first, second


@triton.jit(do_not_specialize=["m"])
def split_k_kernel(
    args: Struct, x_tma: Descriptor, w_tma: Descriptor, partials: tl.tensor, m: Int,
    K_PER_SPLIT: tl.constexpr, CFG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `partials` [split_k, M, N], which the kernel with the epilogue then sums."""
    tile, split, tma = tl.program_id(0), tl.program_id(1), (x_tma, w_tma)
    row, out_col = tile_indices(tile, CFG)
    prologue(args, tile, m, CFG, PDL, split * (K_PER_SPLIT // 2 if CFG.int4 else K_PER_SPLIT))
    col = _weight_rows(tile, CFG)
    if CFG.int4:
        acc = _tiled_gemm_int4(args, row, m, col, split * K_PER_SPLIT, K_PER_SPLIT, CFG)
    else:
        acc, _ = _tiled_gemm(args, tma, tile, m, split * K_PER_SPLIT, K_PER_SPLIT, CFG)
    mask = (row < m) & (out_col < CFG.n)[None, :]
    tl.store(partials + (split * m + row) * CFG.n + out_col[None, :], acc, mask)
