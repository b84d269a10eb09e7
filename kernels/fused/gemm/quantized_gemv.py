"""One row times int8 or int4 weights, at two instructions a weight.

A thread reads two 32-bit words of each column. Masked out of its word, an unsigned integer is
already a subnormal float, itself times a power of two. So no weight is converted: x is scaled
instead, once for all the columns. Terms between 2^-52 and 2^52 keep the precision of fp32.
"""

import triton
import triton.language as tl

from drafthead.kernels.fused.common import Int, Struct
from drafthead.kernels.fused.gemm.int4 import GROUP

RAISED = tl.constexpr(2.0**75)  # on x
LEFT = tl.constexpr(2.0**74)  # on the sum, since the least subnormal is 2^-149


@triton.jit
def load_words(o: Struct, col: tl.tensor, start: Int, L: tl.constexpr) -> Struct:
    """`depth` bytes of each column, as words. In int4, two words come with their groups' scales."""
    word = tl.max_contiguous(tl.arange(0, L.depth // 4), 2) + start // 4
    col, scales = col[:, None], 0
    inside = (word < L.stored // 4)[None, :]
    first = (o.weight + col * L.stored).to(tl.pointer_type(tl.int32))
    words = tl.load(first + word[None, :], inside, 0)
    if L.int4:
        group = tl.max_contiguous(tl.multiple_of(word // (GROUP // 4) * 2 + word % 2, 2), 2)
        scales = tl.load(o.scales + col * (L.stored // GROUP * 2) + group[None, :], inside, 0.0)
    return words, scales


@triton.jit
def _split(x: tl.tensor) -> Struct:
    """The even and the odd places of the last axis."""
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit
def _dot(words: tl.tensor, x: tl.tensor, BITS: tl.constexpr, LOWEST: tl.constexpr) -> tl.tensor:
    """By thread: x times the integers that begin at bit LOWEST of each byte of the words."""
    sign: tl.constexpr = 1 << BITS - 1
    words ^= ~(0x77777777 if BITS == 4 else 0x7F7F7F7F)  # which adds `sign` to each integer
    acc = tl.sum(x.reshape(1, x.shape[1] // 8, 8), 2) * (-sign / LEFT)
    for byte in tl.static_range(8):
        word = _split(words)[byte // 4] >> byte % 4 // 2 * 16
        factor = _split(_split(_split(x)[byte % 2])[byte // 2 % 2])[byte // 4]
        shift = byte % 2 * 8 + LOWEST
        unsigned = word & (2 * sign - 1) << shift
        acc += unsigned.to(tl.float32, bitcast=True) * (factor * (RAISED / (1 << shift)))
    return acc


@triton.jit
def _inputs(o: Struct, row: tl.tensor, rows: Int, at: tl.tensor, L: tl.constexpr) -> tl.tensor:
    at = tl.max_contiguous(at, 8)[None, :]
    return tl.load(o.x + row * o.x_stride + at, (row < rows) & (at < L.inner), 0.0).to(tl.float32)


@triton.jit
def by_words(
    o: Struct, held: Struct, row: tl.tensor, rows: Int, col: tl.tensor, L: tl.constexpr
) -> Struct:
    """The product and x's sum of squares. `held` has the first words; each turn loads the next."""
    words, scales = held
    acc = tl.full([L.cols, L.depth // 8], 0, tl.float32)
    squares = tl.full([1, L.depth // 8], 0, tl.float32)
    for start in range(0, L.stored, L.depth):
        following = load_words(o, col, start + L.depth, L) if L.depth < L.stored else held
        byte = start + tl.arange(0, L.depth)
        if L.int4:
            for high in tl.static_range(2):
                x = _inputs(o, row, rows, byte + (byte // GROUP + high) * GROUP, L)
                acc += _dot(words, x, 4, 4 * high) * _split(scales)[high]
        else:
            x = _inputs(o, row, rows, byte, L)
            acc += _dot(words, x, 8, 0)
            squares += tl.sum((x * x).reshape(1, L.depth // 8, 8), 2)
        words, scales = following
    return tl.sum(acc, 1)[None, :] * LEFT, tl.sum(squares, 1)
