"""Top-k, top-p and min-p without a sort: a bisection on the value at which each cuts a row.

Each pass moves the bounds on to the nearest logits, so a search takes few of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, Struct, as_rows, next_pow2
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Truncation

LARGE = tl.constexpr(1e30)  # stands for infinity, so that every midpoint is a number


@triton.jit
def _read(logits: tl.tensor, col: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    x = tl.load(logits + col, col < VOCAB, -float("inf")).to(tl.float32)
    return tl.minimum(tl.where(x > -LARGE, x, -LARGE), LARGE)


@triton.jit
def _survey(
    logits: tl.tensor, pivot: tl.tensor, top: tl.tensor, temperature: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The weight above the pivot, the least logit above it, and the greatest that is not.

    A logit weighs its unnormalised probability, or 1 where there is no temperature.
    """
    weight = tl.zeros([BLOCK], tl.float32)
    over, under = tl.full([BLOCK], LARGE, tl.float32), tl.full([BLOCK], -LARGE, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = _read(logits, start + tl.arange(0, BLOCK), VOCAB)
        each = 1.0 if temperature is None else tl.exp((x - top) * (1 / temperature))
        weight += tl.where(x > pivot, each, 0.0)
        over = tl.minimum(over, tl.where(x > pivot, x, LARGE))
        under = tl.maximum(under, tl.where(x > pivot, -LARGE, x))
    return tl.sum(weight), tl.min(over), tl.max(under)


@triton.jit
def _lowest_kept(
    logits: tl.tensor, low: tl.tensor, top: tl.tensor, limit: tl.tensor, temperature: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The lowest logit from `low` on that has less than `limit` of weight above it."""
    high = top
    while low < high:
        pivot = tl.maximum(0.5 * low + 0.5 * high, high - 64)  # `low` may be far below the rest
        pivot = tl.where(pivot < high, pivot, low)
        weight, over, under = _survey(logits, pivot, top, temperature, VOCAB, BLOCK)
        low, high = tl.where(weight < limit, low, over), tl.where(weight < limit, under, high)
    return high


@triton.jit(do_not_specialize=["nodes"])
def _truncation_threshold(
    logits: tl.tensor, out: tl.tensor, stride: Int, nodes: Int, truncation: Struct,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    temperature = tl.load(truncation.temperature + row // nodes)
    k, p = tl.load(truncation.top_k + row // nodes), tl.load(truncation.top_p + row // nodes)
    min_p = tl.load(truncation.min_p + row // nodes)
    floor, ceiling = tl.full([], -LARGE, tl.float32), tl.full([], LARGE, tl.float32)
    _, _, top = _survey(logits, ceiling, ceiling, None, VOCAB, BLOCK)
    if k < VOCAB:
        floor = _lowest_kept(logits, floor, top, k, None, VOCAB, BLOCK)
    if p < 1:
        total = tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCAB, BLOCK):
            x = _read(logits, start + tl.arange(0, BLOCK), VOCAB)
            total += tl.where(x >= floor, tl.exp((x - top) * (1 / temperature)), 0.0)
        floor = _lowest_kept(logits, floor, top, p * tl.sum(total), temperature, VOCAB, BLOCK)
    if min_p > 0:
        floor = tl.maximum(floor, top + temperature * tl.log(min_p))
    tl.store(out + row, tl.where(floor > -LARGE, floor, -float("inf")))


def truncation_threshold(logits: Tensor, truncation: Truncation) -> Tensor:
    rows, (batch, nodes, vocab) = as_rows(logits), logits.shape
    out, block = (
        rows.new_empty(batch, nodes, 1, dtype=torch.float32),
        min(next_pow2(vocab, 128), 8192),
    )
    launch(
        _truncation_threshold, (len(rows),), rows, out, rows.stride(0), nodes,
        Truncation(*(x.contiguous() for x in truncation)), vocab, block,
        num_warps=max(block // 256, 1),
    )  # fmt: skip
    return out
