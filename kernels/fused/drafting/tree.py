"""Growing and selecting a draft tree. Candidates are ranked by counting, with no sort."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, next_pow2, require_in_place
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Candidates, KVSpan, Tree

BLOCK_I = 16  # the candidates that one program ranks
BLOCK_J = 256  # those that it compares them with at a time


@triton.jit
def count_better(score_i: tl.tensor, i: tl.tensor, score_j: tl.tensor, j: tl.tensor) -> tl.tensor:
    """For each i, how many j rank before it. A tie goes to the lower index, and NaN is -inf."""
    a = tl.where(score_i == score_i, score_i, -float("inf"))[:, None]
    b = tl.where(score_j == score_j, score_j, -float("inf"))[None, :]
    better = (b > a) | ((b == a) & (j[None, :] < i[:, None]))
    return tl.sum(better.to(tl.int32), 1)


@triton.jit
def _child_scores(
    scores: tl.tensor, frontier: tl.tensor, log_probs: tl.tensor, child: tl.tensor,
    CHILDREN: tl.constexpr, K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    parent = tl.load(frontier + child // K, child < CHILDREN, 0)
    log_prob = tl.load(log_probs + child, child < CHILDREN, -float("inf"))
    return tl.load(scores + parent) + log_prob, parent


@triton.jit(do_not_specialize=["pool_size", "start"])
def _grow_tree_kernel(
    pool_tokens: tl.tensor, pool_parents: tl.tensor, pool_scores: tl.tensor, frontier: tl.tensor,
    log_probs: tl.tensor, tokens: tl.tensor, best: tl.tensor, best_parents: tl.tensor,
    best_tokens: tl.tensor, pool_size: Int, start: Int, CHILDREN: tl.constexpr, K: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_J: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    seq = tl.program_id(0).to(tl.int64)
    pool_scores += seq * pool_size
    frontier += seq * (CHILDREN // K)
    log_probs += seq * CHILDREN
    child = tl.program_id(1) * BLOCK_I + tl.arange(0, BLOCK_I)
    mask = child < CHILDREN
    token = tl.load(tokens + seq * CHILDREN + child, mask)
    score, parent = _child_scores(pool_scores, frontier, log_probs, child, CHILDREN, K)
    rank = tl.zeros([BLOCK_I], tl.int32)
    for first in range(0, CHILDREN, BLOCK_J):
        other = first + tl.arange(0, BLOCK_J)
        other_score, _ = _child_scores(pool_scores, frontier, log_probs, other, CHILDREN, K)
        rank += count_better(score, child, other_score, other)
    tl.store(pool_scores + start + child, score, mask)
    tl.store(pool_tokens + seq * pool_size + start + child, token, mask)
    tl.store(pool_parents + seq * pool_size + start + child, parent, mask)
    is_best = mask & (rank < WIDTH)
    tl.store(best + seq * WIDTH + rank, start + child, is_best)
    tl.store(best_parents + seq * WIDTH + rank, child // K, is_best)
    tl.store(best_tokens + seq * WIDTH + rank, token, is_best)


def grow_tree(
    pool: Candidates, start: int, frontier: Tensor, log_probs: Tensor, tokens: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    require_in_place("grow_tree", "pool", pool)
    batch, parents, k = tokens.shape
    children = parents * k
    width = min(width, children)
    best, best_parents, best_tokens = (tokens.new_empty(batch, width) for _ in range(3))
    launch(
        _grow_tree_kernel, (batch, triton.cdiv(children, BLOCK_I)),
        *pool, frontier.contiguous(), log_probs.contiguous(), tokens.contiguous(),
        best, best_parents, best_tokens, pool.scores.shape[1], start,
        children, k, width, BLOCK_I, min(next_pow2(children), BLOCK_J),
    )  # fmt: skip
    return best, best_parents, best_tokens


@triton.jit(do_not_specialize=["pool_size", "start", "end"])
def _stop_unsure_kernel(
    pool_parents: tl.tensor, pool_scores: tl.tensor, frontier: tl.tensor, kept: tl.tensor,
    is_sure: tl.tensor, pool_size: Int, start: Int, end: Int, min_confidence: float,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    seq, offs = tl.program_id(0).to(tl.int64), tl.arange(0, triton.next_power_of_2(WIDTH))
    nodes = tl.load(frontier + seq * WIDTH + offs, offs < WIDTH, 0)
    scores = tl.load(pool_scores + seq * pool_size + nodes, offs < WIDTH, -float("inf"))
    sure = tl.sum(tl.exp(scores)) >= min_confidence
    tl.store(is_sure + seq, sure)
    tl.store(kept + seq * WIDTH + offs, tl.where(sure, nodes, end - 1), offs < WIDTH)
    for first in range(start, end, BLOCK):
        index = first + tl.arange(0, BLOCK)
        tl.store(pool_scores + seq * pool_size + index, -float("inf"), index < end)
        tl.store(pool_parents + seq * pool_size + index, index, index < end)


def stop_unsure(
    pool: Candidates, start: int, end: int, frontier: Tensor, min_confidence: float
) -> tuple[Tensor, Tensor]:
    require_in_place("stop_unsure", "pool", pool)
    batch, width = frontier.shape
    kept, is_sure = frontier.new_empty(batch, width), frontier.new_empty(batch, dtype=torch.bool)
    launch(
        _stop_unsure_kernel, (batch,), pool.parents, pool.scores, frontier.contiguous(), kept,
        is_sure, pool.scores.shape[1], start, end, float(min_confidence), width, 4 * BLOCK_J,
    )  # fmt: skip
    return kept, is_sure


@triton.jit
def _rank_kernel(
    scores: tl.tensor, ranks: tl.tensor, order: tl.tensor,
    POOL_SIZE: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_J: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """`order` is the candidates' descending argsort, and `ranks` its inverse."""
    pdl_sync(PDL)
    base = tl.program_id(0).to(tl.int64) * POOL_SIZE
    index = tl.program_id(1) * BLOCK_I + tl.arange(0, BLOCK_I)
    score = tl.load(scores + base + index, index < POOL_SIZE)
    rank = tl.zeros([BLOCK_I], tl.int32)
    for first in range(0, POOL_SIZE, BLOCK_J):
        other = first + tl.arange(0, BLOCK_J)
        other_score = tl.load(scores + base + other, other < POOL_SIZE, -float("inf"))
        rank += count_better(score, index, other_score, other)
    tl.store(ranks + base + index, rank, index < POOL_SIZE)
    tl.store(order + base + rank, index, index < POOL_SIZE)


@triton.jit
def _build_tree_kernel(
    pool_tokens: tl.tensor, pool_parents: tl.tensor, pool_scores: tl.tensor, ranks: tl.tensor,
    order: tl.tensor, tokens: tl.tensor, parents: tl.tensor, depths: tl.tensor, valid: tl.tensor,
    tree_mask: tl.tensor, draft_probs: tl.tensor, POOL_SIZE: tl.constexpr, NODES: tl.constexpr,
    MAX_DEPTH: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    seq = tl.program_id(0).to(tl.int64)
    base, node = seq * POOL_SIZE, tl.program_id(1) * BLOCK_I + tl.arange(0, BLOCK_I)
    mask, others = node < NODES, tl.arange(0, BLOCK_N)[None, :]
    candidate = tl.load(order + base + node, mask, 0)
    score = tl.load(pool_scores + base + candidate)
    is_valid = score > -float("inf")
    ancestor = tl.where(is_valid, tl.load(pool_parents + base + candidate), 0)
    offs = seq * NODES + node
    tl.store(tokens + offs, tl.load(pool_tokens + base + candidate), mask)
    tl.store(parents + offs, tl.load(ranks + base + ancestor), mask)
    tl.store(valid + offs, is_valid, mask)
    given_parent = tl.exp(score - tl.load(pool_scores + base + ancestor))
    tl.store(draft_probs + offs, tl.where(is_valid, given_parent, 0.0), mask)
    on_path = others == node[:, None]
    for _ in range(MAX_DEPTH):
        on_path |= others == tl.load(ranks + base + ancestor)[:, None]
        ancestor = tl.load(pool_parents + base + ancestor)
    tl.store(depths + offs, tl.sum(on_path.to(tl.int32), 1) - 1, mask)
    tl.store(tree_mask + offs[:, None] * NODES + others, on_path, mask[:, None] & (others < NODES))


def select_tree(pool: Candidates, nodes: int, max_depth: int) -> Tree:
    pool = Candidates(*(field.contiguous() for field in pool))
    batch, pool_size = pool.scores.shape
    ranks, order = (pool.tokens.new_empty(batch, pool_size, dtype=torch.int32) for _ in range(2))
    tokens, parents, depths = (pool.tokens.new_empty(batch, nodes) for _ in range(3))
    valid = torch.empty_like(tokens, dtype=torch.bool)
    mask, draft_probs = valid.new_empty(batch, nodes, nodes), pool.scores.new_empty(batch, nodes)
    tree = Tree(tokens, parents, depths, valid, mask, draft_probs)
    block_i, block_j = BLOCK_I // 2, min(next_pow2(pool_size), 8 * BLOCK_J)  # usually one iteration
    launch(
        _rank_kernel, (batch, triton.cdiv(pool_size, block_i)),
        pool.scores, ranks, order, pool_size, block_i, block_j,
    )  # fmt: skip
    launch(
        _build_tree_kernel, (batch, triton.cdiv(nodes, BLOCK_I)),
        *pool, ranks, order, *tree, pool_size, nodes, max_depth, BLOCK_I, next_pow2(nodes),
    )  # fmt: skip
    return tree


@triton.jit
def _tree_kv_span_kernel(
    tree_mask: tl.tensor, lengths: tl.tensor, ends: tl.tensor, recent: tl.tensor,
    NODES: tl.constexpr, NUM_RECENT: tl.constexpr, BLOCK_N: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    node, others = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N)
    length = tl.load(lengths + node // NODES)
    on_path = tl.load(tree_mask + node * NODES + others, others < NODES, 0).to(tl.int32)
    order, first_depth = tl.cumsum(on_path, 0) * on_path, tl.sum(on_path) - NUM_RECENT
    depths = first_depth + tl.arange(0, NUM_RECENT)  # negative ones lie in the verified prefix
    ancestors = tl.max(tl.where(order[None, :] == depths[:, None] + 1, others[None, :], 0), 1)
    out = recent + node * NUM_RECENT + tl.arange(0, NUM_RECENT)
    tl.store(out, length + tl.where(depths > 0, ancestors, depths))
    tl.store(ends + node, tl.maximum(length + first_depth, 0))


def tree_kv_span(mask: Tensor, lengths: Tensor, num_recent: int) -> KVSpan:
    batch, nodes, _ = mask.shape
    ends, block_n = lengths.new_empty(batch, nodes), next_pow2(nodes)
    recent = lengths.new_empty(batch, nodes, num_recent, dtype=torch.int32)
    launch(
        _tree_kv_span_kernel, (batch * nodes,), mask.contiguous(), lengths.contiguous(), ends,
        recent, nodes, num_recent, block_n, num_warps=min(max(block_n // 64, 1), 8),
    )  # fmt: skip
    return KVSpan(ends, recent=recent)
