"""A block drafter's candidates, all depths at once: one launch rescores them, and one searches."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, as_rows, next_pow2, require_in_place, unit_stride
from drafthead.kernels.fused.drafting.tree import count_better
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Candidates

KEY_TILE = 8192  # elements of the candidates' keys that a program reads at a time
TAKEN = tl.constexpr(1 - 2**31)  # sorts below the key of every score


@triton.jit
def _logsumexp(x: tl.tensor, mask: tl.tensor) -> tl.tensor:
    top = tl.max(tl.where(mask, x, -float("inf")))
    return top + tl.log(tl.sum(tl.where(mask, tl.exp(x - top), 0.0)))


@triton.jit(do_not_specialize=["candidates", "rescored", "k"])
def _rerank_kernel(
    log_probs: tl.tensor, tokens: tl.tensor, queries: tl.tensor, keys: tl.tensor, rows: tl.tensor,
    scales: tl.tensor, best_log_probs: tl.tensor, best_tokens: tl.tensor, best: tl.tensor,
    key_stride: Int, rows_stride: Int, candidates: Int, rescored: Int, k: Int,
    WIDTH: tl.constexpr, BLOCK_C: tl.constexpr, BLOCK_E: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (slots, queries of a slot)."""
    pdl_sync(PDL)
    slot, index = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_C)
    query, has_key = slot * tl.num_programs(1) + tl.program_id(1), index < rescored
    row = tl.load(rows + slot * rows_stride + index, has_key, 0)
    log_prob = tl.load(log_probs + slot * candidates + index, index < candidates, -float("inf"))
    token = tl.load(tokens + slot * candidates + index, index < candidates, 0)
    acc = tl.zeros([BLOCK_C, BLOCK_E], tl.float32)
    for start in range(0, WIDTH, BLOCK_E):
        dim = start + tl.arange(0, BLOCK_E)[None, :]
        key = tl.load(keys + row[:, None] * key_stride + dim, dim < WIDTH, 0.0)
        acc += key.to(tl.float32) * tl.load(queries + query * WIDTH + dim, dim < WIDTH, 0.0)
    logit = log_prob + tl.sum(acc, 1) * tl.load(scales + slot)
    total = tl.minimum(_logsumexp(log_prob, has_key), 0.0)
    log_prob = tl.where(has_key, logit - _logsumexp(logit, has_key) + total, log_prob)
    rank = count_better(log_prob, index, log_prob, index)
    tl.store(best_log_probs + query * k + rank, log_prob, rank < k)
    tl.store(best_tokens + query * k + rank, token, rank < k)
    tl.store(best + query * k + rank, index, rank < k)


def rerank_tokens(
    log_probs: Tensor,
    tokens: Tensor,
    queries: Tensor,
    keys: Tensor,
    rows: Tensor,
    scales: Tensor,
    k: int,
) -> tuple[Tensor, Tensor, Tensor]:
    shape, width, candidates = (*queries.shape[:-1], k), keys.shape[1], tokens.shape[-1]
    out = log_probs.new_empty(shape), tokens.new_empty(shape), tokens.new_empty(shape)
    keys, rows, block_c = unit_stride(keys), as_rows(rows), next_pow2(candidates, 2)
    launch(
        _rerank_kernel, (len(rows), queries.shape[-2]), log_probs.contiguous(),
        tokens.contiguous(), queries.contiguous(), keys, rows, scales.contiguous(), *out,
        keys.stride(0), rows.stride(0), candidates, rows.shape[1], k,
        width, block_c, min(next_pow2(width), max(KEY_TILE // block_c, 1)), num_warps=8,
    )  # fmt: skip
    return out


@triton.jit
def _best_indices(scores: tl.tensor, mask: tl.tensor, k: Int, BLOCK: tl.constexpr) -> tl.tensor:
    """[BLOCK]: of the k best scores, as `count_better` ranks them.

    The keys are integers, of which a warp finds the maximum in one instruction.
    """
    size: tl.constexpr = scores.shape[0]
    bits = tl.where(scores == scores, scores, -float("inf")).to(tl.int32, bitcast=True)
    keys = tl.where(mask, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), TAKEN)
    index, best = tl.arange(0, size), tl.zeros([BLOCK], tl.int32)
    for rank in range(k):
        first = tl.min(tl.where(keys == tl.max(keys), index, size - 1))
        keys = tl.where(index == first, TAKEN, keys)
        best = tl.where(tl.arange(0, BLOCK) == rank, first, best)
    return best


@triton.jit(do_not_specialize=["pool_size", "depths", "table_rows", "k", "width"])
def _grow_block_kernel(
    pool_tokens: tl.tensor, pool_parents: tl.tensor, pool_scores: tl.tensor, log_probs: tl.tensor,
    tokens: tl.tensor, next_rows: tl.tensor, last: tl.tensor, pool_size: Int, depths: Int,
    table_rows: Int, k: Int, width: Int, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tree. Its frontier stays in registers from depth to depth."""
    pdl_sync(PDL)
    tree, index = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK * BLOCK)
    parent, child = index // BLOCK, index % BLOCK
    nodes, rows = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    scores = tl.zeros([BLOCK], tl.float32) + tl.load(pool_scores + tree * pool_size)
    start, count = tl.full([], 1, tl.int32), tl.full([], 1, tl.int32)
    for depth in range(depths):
        mask = (parent < count) & (child < k)
        entry = ((tree * depths + depth) * table_rows + tl.gather(rows, parent, 0)) * k + child
        token = tl.load(tokens + entry, mask)
        if next_rows is not None:
            next_row = tl.load(next_rows + entry, mask, 0).to(tl.int32)
        score = tl.gather(scores, parent, 0) + tl.load(log_probs + entry, mask, 0.0)
        offs = tree * pool_size + start + parent * k + child
        tl.store(pool_scores + offs, score, mask)
        tl.store(pool_tokens + offs, token, mask)
        tl.store(pool_parents + offs, tl.gather(nodes, parent, 0), mask)
        best = _best_indices(score, mask, width, BLOCK)
        nodes, scores = start + best // BLOCK * k + best % BLOCK, tl.gather(score, best, 0)
        if next_rows is not None:
            rows = tl.gather(next_row, best, 0)
        start, count = start + count * k, tl.minimum(count * k, width)
    ranks = tl.arange(0, BLOCK)
    tl.store(last + tree * count + ranks, nodes, ranks < count)


def grow_block(
    pool: Candidates, log_probs: Tensor, tokens: Tensor, next_rows: Tensor | None, width: int
) -> Tensor:
    require_in_place("grow_block", "pool", pool)
    batch, depths, table_rows, k = tokens.shape
    last, block = tokens.new_empty(batch, min(width, k**depths)), next_pow2(max(width, k), 2)
    tables = (x if x is None else x.contiguous() for x in (log_probs, tokens, next_rows))
    launch(
        _grow_block_kernel, (batch,), *pool, *tables, last, pool.scores.shape[1], depths,
        table_rows, k, width, block, num_warps=min(max(block**2 // 256, 1), 16),
    )  # fmt: skip
    return last
