"""GEMV with int8 or int4 weights that stay packed in 32-bit words: two instructions a weight.

A thread reads two words of each weight row. An unsigned integer masked out of its word is already a
subnormal float, equal to that integer times a power of two. So no weight is converted: x is scaled
instead, once for all the rows. Terms between 2^-52 and 2^52 keep fp32's precision.
"""

import triton
import triton.language as tl

from drafthead.kernels.fused.common import Int, Struct
from drafthead.kernels.fused.gemm.int4 import GROUP_SIZE

# Together they undo the smallest subnormal, 2^-149.
INPUT_SCALE = tl.constexpr(2.0**75)
OUTPUT_SCALE = tl.constexpr(2.0**74)


@triton.jit
def load_packed(args: Struct, col: tl.tensor, start: Int, CFG: tl.constexpr) -> Struct:
    """`block_k` bytes of each weight row as words, and for int4 their groups' scales."""
    word = tl.max_contiguous(tl.arange(0, CFG.block_k // 4), 2) + start // 4
    col, scales = col[:, None], 0
    mask = (word < CFG.packed_k // 4)[None, :]
    row_start = (args.weight + col * CFG.packed_k).to(tl.pointer_type(tl.int32))
    words = tl.load(row_start + word[None, :], mask, 0)
    if CFG.int4:
        group = tl.max_contiguous(tl.multiple_of(word // (GROUP_SIZE // 4) * 2 + word % 2, 2), 2)
        groups: tl.constexpr = CFG.packed_k // GROUP_SIZE * 2
        scales = tl.load(args.scales + col * groups + group[None, :], mask, 0.0)
    return words, scales


@triton.jit
def _deinterleave(x: tl.tensor) -> Struct:
    """The even and the odd elements of the last axis."""
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit
def _dot(words: tl.tensor, x: tl.tensor, BITS: tl.constexpr, LOW_BIT: tl.constexpr) -> tl.tensor:
    """Each thread's dot product of x and the integers that start at LOW_BIT of each byte."""
    zero_point: tl.constexpr = 1 << BITS - 1
    words ^= ~(0x77777777 if BITS == 4 else 0x7F7F7F7F)  # adds the zero point to each integer
    acc = tl.sum(x.reshape(1, x.shape[1] // 8, 8), 2) * (-zero_point / OUTPUT_SCALE)
    for byte in tl.static_range(8):
        word = _deinterleave(words)[byte // 4] >> byte % 4 // 2 * 16
        factor = _deinterleave(_deinterleave(_deinterleave(x)[byte % 2])[byte // 2 % 2])[byte // 4]
        shift = byte % 2 * 8 + LOW_BIT
        unsigned = word & (2 * zero_point - 1) << shift
        acc += unsigned.to(tl.float32, bitcast=True) * (factor * (INPUT_SCALE / (1 << shift)))
    return acc


@triton.jit
def _load_x(args: Struct, row: tl.tensor, m: Int, k: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    k = tl.max_contiguous(k, 8)[None, :]
    return tl.load(args.x + row * args.x_stride + k, (row < m) & (k < CFG.k), 0.0).to(tl.float32)


@triton.jit
def packed_gemv(
    args: Struct, preloaded: Struct, row: tl.tensor, m: Int, col: tl.tensor, CFG: tl.constexpr
) -> Struct:
    """The result and x's sum of squares. Each iteration loads the next one's weights."""
    words, scales = preloaded
    acc = tl.full([CFG.block_n, CFG.block_k // 8], 0, tl.float32)
    squares = tl.full([1, CFG.block_k // 8], 0, tl.float32)
    loops: tl.constexpr = CFG.block_k < CFG.packed_k
    for start in range(0, CFG.packed_k, CFG.block_k):
        upcoming = load_packed(args, col, start + CFG.block_k, CFG) if loops else preloaded
        byte = start + tl.arange(0, CFG.block_k)
        if CFG.int4:
            for high in tl.static_range(2):
                x = _load_x(args, row, m, byte + (byte // GROUP_SIZE + high) * GROUP_SIZE, CFG)
                acc += _dot(words, x, 4, 4 * high) * _deinterleave(scales)[high]
        else:
            x = _load_x(args, row, m, byte, CFG)
            acc += _dot(words, x, 8, 0)
            squares += tl.sum((x * x).reshape(1, CFG.block_k // 8, 8), 2)
        words, scales = upcoming
    return tl.sum(acc, 1)[None, :] * OUTPUT_SCALE, tl.sum(squares, 1)
