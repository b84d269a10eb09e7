"""One tile of `norm(x) @ weight.T + bias`, by each path. The kernels add their own epilogues.

A norm whose gain is already in the weight is one factor for each row. That commutes with the
product, so it goes on the result, and nothing waits for the sum of squares. The kernel that
wrote x may have left that sum, in parts.

A kernel calls `place` and `begin`, loads what its epilogue needs, then calls `product` or `pairs`.
Throughout, `o` is an `Operands` and `L` a `Layout`, both of operands.py.
"""

import triton
import triton.language as tl

from drafthead.kernels.fused.common import Int, Struct, sum_over_warps
from drafthead.kernels.fused.gemm.int4 import GROUP, nibbles
from drafthead.kernels.fused.gemm.quantized_gemv import by_words, load_words
from drafthead.kernels.fused.runtime.pdl import (
    CACHE_LINE_BYTES,
    pdl_launch_dependents,
    pdl_wait,
    prefetch_l2,
)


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
def _by_eights(SIZE: tl.constexpr) -> tl.tensor:
    """Offsets of which a thread reads eight at a time, as it does of x, so that the two line up."""
    return tl.max_contiguous(tl.arange(0, SIZE), 8)


@triton.jit
def _weights(
    o: Struct, col: tl.tensor, start: Int, SIZE: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    """[columns, SIZE]. The scale of an int8 or fp8 row is left for the end."""
    at = ((_by_eights(SIZE) if L.path == "matvec" else tl.arange(0, SIZE)) + start)[None, :]
    w = tl.load(o.weight + col[:, None] * o.weight_stride + at, at < L.inner, 0.0)
    if o.scales is not None and L.path != "matvec":
        w = w.to(o.x.dtype.element_ty)
    return w


@triton.jit
def _inputs(
    o: Struct, row: tl.tensor, rows: Int, start: Int, SIZE: tl.constexpr, L: tl.constexpr
) -> tl.tensor:
    at = (tl.arange(0, SIZE) + start)[None, :]
    return tl.load(o.x + row * o.x_stride + at, (row < rows) & (at < L.inner), 0.0)


@triton.jit
def _squares(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32) * x.to(tl.float32)


@triton.jit
def begin(o: Struct, tile: Int, rows: Int, L: tl.constexpr, PDL: tl.constexpr) -> Struct:
    """Fetch the first weights while the kernel ahead is still running, then wait for it."""
    if L.early:
        pdl_launch_dependents(PDL)
    col, first, second, squares = _columns(tile, L), 0, 0, 0
    if o.bias is not None:
        prefetch_l2(o.bias + col, PDL)
    if L.ahead:
        line: tl.constexpr = CACHE_LINE_BYTES * 8 // o.weight.dtype.element_ty.primitive_bitwidth
        at = tl.arange(0, triton.next_power_of_2((L.ahead + line - 1) // line))[None, :] * line
        prefetch_l2(o.weight + col[:, None] * o.weight_stride + tl.minimum(at, L.ahead - 1), PDL)
    if L.path == "matvec" or L.path == "skinny":
        first = _weights(o, col, 0, L.depth, L)
    if L.path == "words":
        first = load_words(o, col, 0, L)
    if L.rest:
        second = _weights(o, col, L.depth, L.rest, L)
    pdl_wait(PDL)
    if o.squares is not None:
        row, part = place(tile, L)[0], tl.arange(0, triton.next_power_of_2(L.squares))[None, :]
        squares = tl.load(
            o.squares + row * L.squares + part, (row < rows) & (part < L.squares), 0.0
        )
    return first, second, squares


@triton.jit
def _matvec(
    o: Struct, held: Struct, row: tl.tensor, rows: Int, col: tl.tensor, L: tl.constexpr
) -> Struct:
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
def _skinny(o: Struct, held: Struct, row: tl.tensor, rows: Int, L: tl.constexpr) -> Struct:
    """The whole inner axis at once, with a slice of it for each warp: no loop, and short chains."""
    x = _inputs(o, row, rows, 0, L.depth, L)
    if L.rest:
        x_rest = _inputs(o, row, rows, L.depth, L.rest, L)
    acc = _dot_by_warps(x, held[0], tl.full([L.warps, L.rows, L.cols], 0, tl.float32), L)
    squares = tl.sum(_squares(x), 1)
    if L.rest:
        acc = _dot_by_warps(x_rest, held[1], acc, L)
        squares += tl.sum(_squares(x_rest), 1)
    return sum_over_warps(acc), squares


@triton.jit
def _tiled(
    o: Struct, row: tl.tensor, rows: Int, col: tl.tensor, first: Int, COUNT: tl.constexpr,
    L: tl.constexpr,
) -> Struct:  # fmt: skip
    """A pipelined loop over COUNT of the inner axis.

    The sums of squares are the diagonal of `x @ x.T`, which keeps x out of the registers.
    """
    acc = tl.full([L.cols, L.rows] if L.swap else [L.rows, L.cols], 0, tl.float32)
    if L.lanes:
        acc = tl.full([L.warps, L.rows, L.cols], 0, tl.float32)
    gram = tl.full([L.rows, L.rows], 0, tl.float32)
    for offset in range(0, COUNT, L.depth):
        w = _weights(o, col, first + offset, L.depth, L)
        x = _inputs(o, row, rows, first + offset, L.depth, L).to(w.dtype)
        if L.lanes:
            acc = _dot_by_warps(x, w, acc, L)
        elif L.swap:
            acc = tl.dot(w, x.T, acc, input_precision=L.precision)
        else:
            acc = tl.dot(x, w.T, acc, input_precision=L.precision)
        if o.eps is not None and o.squares is None:
            gram = tl.dot(x, x.T, gram, input_precision=L.precision)
    if L.swap:
        acc = acc.T
    if L.lanes:
        acc = sum_over_warps(acc)
    diagonal = tl.arange(0, L.rows)[:, None] == tl.arange(0, L.rows)[None, :]
    return acc, tl.sum(tl.where(diagonal, gram, 0.0), 1)


@triton.jit
def _tiled_int4(
    o: Struct, row: tl.tensor, rows: Int, col: tl.tensor, first: Int, COUNT: tl.constexpr,
    L: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The same loop with a product for each group, so that its scale goes on the result."""
    stored: tl.constexpr = L.stored // GROUP  # pairs of groups
    acc = tl.full([L.cols, L.rows] if L.swap else [L.rows, L.cols], 0, tl.float32)
    for offset in tl.range(0, COUNT, 2 * GROUP, num_stages=L.stages):
        pair = (first + offset) // (2 * GROUP)
        read = tl.minimum(pair, stored - 1)  # past the end, x is 0
        at = col[:, None] * o.weight_stride + read * GROUP + tl.arange(0, GROUP)[None, :]
        packed = tl.load(o.weight + at)
        for high in tl.static_range(2):
            x = _inputs(o, row, rows, (2 * pair + high) * GROUP, GROUP, L)
            scale = tl.load(o.scales + (col * stored + read) * 2 + high)
            w = nibbles(packed, high, x.dtype, L.compiled)
            if L.swap:
                acc += tl.dot(w, x.T, input_precision=L.precision) * scale[:, None]
            else:
                acc += tl.dot(x, w.T, input_precision=L.precision) * scale[None, :]
    return acc.T if L.swap else acc


@triton.jit
def _sum_of_parts(
    o: Struct, row: tl.tensor, rows: Int, col: tl.tensor, L: tl.constexpr
) -> tl.tensor:
    inside = (row < rows) & (col < L.width)[None, :]
    acc = tl.load(o.x + row * o.x_stride + col[None, :], inside, 0.0).to(tl.float32)
    for split in tl.static_range(1, tl.constexpr(L.splits)):
        acc += tl.load(o.x + (split * rows + row) * o.x_stride + col[None, :], inside, 0.0)
    return _scaled_and_shifted(o, acc, col, L)


@triton.jit
def _scaled_and_shifted(o: Struct, acc: tl.tensor, col: tl.tensor, L: tl.constexpr) -> tl.tensor:
    if o.scales is not None and not L.int4:
        acc *= tl.load(o.scales + col, col < L.width, 0.0)[None, :]
    if o.bias is not None:
        acc += tl.load(o.bias + col, col < L.width, 0.0).to(tl.float32)[None, :]
    return acc


@triton.jit
def product(o: Struct, held: Struct, tile: Int, rows: Int, L: tl.constexpr) -> tl.tensor:
    """The tile, in fp32."""
    row, own = place(tile, L)
    col = _columns(tile, L)
    if L.path == "parts":
        acc = _sum_of_parts(o, row, rows, own, L)
    else:
        if L.path == "matvec":
            acc, squares = _matvec(o, held, row, rows, col, L)
        elif L.path == "words":
            acc, squares = by_words(o, held[0], row, rows, col, L)
        elif L.path == "skinny":
            acc, squares = _skinny(o, held, row, rows, L)
        elif L.int4:
            acc = _tiled_int4(o, row, rows, col, 0, L.inner, L)
        else:
            acc, squares = _tiled(o, row, rows, col, 0, L.inner, L)
        if o.squares is not None:
            squares = tl.sum(held[2], 1)
        if o.eps is not None:
            acc *= tl.rsqrt(squares / L.inner + o.eps)[:, None]
        acc = _scaled_and_shifted(o, acc, col, L)
    return acc


@triton.jit
def pairs(
    o: Struct, held: Struct, tile: Int, rows: Int, L: tl.constexpr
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
def split_product(
    o: Struct,
    parts: tl.tensor,
    rows: Int,
    SHARE: tl.constexpr,
    L: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tile, split = tl.program_id(0), tl.program_id(1)
    row, col = place(tile, L)
    begin(o, tile, rows, L, PDL)
    if L.int4:
        acc = _tiled_int4(o, row, rows, _columns(tile, L), split * SHARE, SHARE, L)
    else:
        acc, _ = _tiled(o, row, rows, _columns(tile, L), split * SHARE, SHARE, L)
    inside = (row < rows) & (col < L.width)[None, :]
    tl.store(parts + (split * rows + row) * L.width + col[None, :], acc, inside)
