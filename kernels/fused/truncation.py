"""Top-k, top-p and min-p without a sort: a binary search for the logit at which each cuts a row.

Every iteration snaps the bounds to the nearest logits, so the search ends after a few.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, Struct, as_rows, next_pow2
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Truncation

LARGE = tl.constexpr(1e30)  # replaces infinity, so that every midpoint is finite


@triton.jit
def _load_clamped(logits: tl.tensor, col: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    x = tl.load(logits + col, col < VOCAB, -float("inf")).to(tl.float32)
    return tl.minimum(tl.where(x > -LARGE, x, -LARGE), LARGE)


@triton.jit
def _partition_stats(
    logits: tl.tensor, pivot: tl.tensor, row_max: tl.tensor, temperature: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The mass above the pivot, the smallest logit above it, and the largest that is not.

    A logit's mass is its unnormalized probability (top-p), or 1 without a temperature (top-k).
    """
    mass = tl.zeros([BLOCK], tl.float32)
    above, below = tl.full([BLOCK], LARGE, tl.float32), tl.full([BLOCK], -LARGE, tl.float32)
    for start in range(0, VOCAB, BLOCK):
        x = _load_clamped(logits, start + tl.arange(0, BLOCK), VOCAB)
        x_mass = 1.0 if temperature is None else tl.exp((x - row_max) * (1 / temperature))
        mass += tl.where(x > pivot, x_mass, 0.0)
        above = tl.minimum(above, tl.where(x > pivot, x, LARGE))
        below = tl.maximum(below, tl.where(x > pivot, -LARGE, x))
    return tl.sum(mass), tl.min(above), tl.max(below)


@triton.jit
def _search_threshold(
    logits: tl.tensor, low: tl.tensor, row_max: tl.tensor, limit: tl.tensor, temperature: tl.tensor,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The smallest logit, from `low` up, with less than `limit` of mass above it."""
    high = row_max
    while low < high:
        pivot = tl.maximum(0.5 * low + 0.5 * high, high - 64)  # `low` may be far below the rest
        pivot = tl.where(pivot < high, pivot, low)
        mass, above, below = _partition_stats(logits, pivot, row_max, temperature, VOCAB, BLOCK)
        low, high = tl.where(mass < limit, low, above), tl.where(mass < limit, below, high)
    return high


@triton.jit(do_not_specialize=["nodes"])
def _truncation_threshold_kernel(
    logits: tl.tensor, out: tl.tensor, stride: Int, nodes: Int, truncation: Struct,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    temperature = tl.load(truncation.temperature + row // nodes)
    k, p = tl.load(truncation.top_k + row // nodes), tl.load(truncation.top_p + row // nodes)
    min_p = tl.load(truncation.min_p + row // nodes)
    threshold, ceiling = tl.full([], -LARGE, tl.float32), tl.full([], LARGE, tl.float32)
    _, _, row_max = _partition_stats(logits, ceiling, ceiling, None, VOCAB, BLOCK)
    if k < VOCAB:
        threshold = _search_threshold(logits, threshold, row_max, k, None, VOCAB, BLOCK)
    if p < 1:
        mass = tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCAB, BLOCK):
            x = _load_clamped(logits, start + tl.arange(0, BLOCK), VOCAB)
            mass += tl.where(x >= threshold, tl.exp((x - row_max) * (1 / temperature)), 0.0)
        limit = p * tl.sum(mass)
        threshold = _search_threshold(logits, threshold, row_max, limit, temperature, VOCAB, BLOCK)
    if min_p > 0:
        threshold = tl.maximum(threshold, row_max + temperature * tl.log(min_p))
    tl.store(out + row, tl.where(threshold > -LARGE, threshold, -float("inf")))


def truncation_threshold(logits: Tensor, truncation: Truncation) -> Tensor:
    rows, (batch, nodes, vocab) = as_rows(logits), logits.shape
    out = rows.new_empty(batch, nodes, 1, dtype=torch.float32)
    block = min(next_pow2(vocab, 128), 8192)
    launch(
        _truncation_threshold_kernel, (len(rows),), rows, out, rows.stride(0), nodes,
        Truncation(*(x.contiguous() for x in truncation)), vocab, block,
        num_warps=max(block // 256, 1),
    )  # fmt: skip
    return out
