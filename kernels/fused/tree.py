"""Growing and choosing a tree. A candidate counts those that beat it, so nothing is sorted."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, next_pow2
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Candidates, KVSpan, Tree

MINE, RIVALS = 16, 256  # candidates that one program ranks, and rivals that it reads at a time


@triton.jit
def _beaten_by(
    score: tl.tensor, index: tl.tensor, rival_score: tl.tensor, rival_index: tl.tensor
) -> tl.tensor:
    """How many rivals precede each candidate. A NaN counts as -inf."""
    mine = tl.where(score == score, score, -float("inf"))[:, None]
    theirs = tl.where(rival_score == rival_score, rival_score, -float("inf"))[None, :]
    ahead = (theirs > mine) | ((theirs == mine) & (rival_index[None, :] < index[:, None]))
    return tl.sum(ahead.to(tl.int32), 1)


@triton.jit
def _child_scores(
    scores: tl.tensor, frontier: tl.tensor, log_probs: tl.tensor, child: tl.tensor,
    CHILDREN: tl.constexpr, K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    parent = tl.load(frontier + child // K, child < CHILDREN, 0)
    own = tl.load(log_probs + child, child < CHILDREN, -float("inf"))
    return tl.load(scores + parent) + own, parent


@triton.jit(do_not_specialize=["size", "start"])
def _grow_tree(
    pool_tokens: tl.tensor, pool_parents: tl.tensor, pool_scores: tl.tensor, frontier: tl.tensor,
    log_probs: tl.tensor, tokens: tl.tensor, best: tl.tensor, origins: tl.tensor,
    best_tokens: tl.tensor, size: Int, start: Int, CHILDREN: tl.constexpr, K: tl.constexpr,
    WIDTH: tl.constexpr, MINE: tl.constexpr, RIVALS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    row = tl.program_id(0).to(tl.int64)
    pool_scores += row * size
    frontier += row * (CHILDREN // K)
    log_probs += row * CHILDREN
    child = tl.program_id(1) * MINE + tl.arange(0, MINE)
    real = child < CHILDREN
    token = tl.load(tokens + row * CHILDREN + child, real)
    score, parent = _child_scores(pool_scores, frontier, log_probs, child, CHILDREN, K)
    rank = tl.zeros([MINE], tl.int32)
    for first in range(0, CHILDREN, RIVALS):
        rival = first + tl.arange(0, RIVALS)
        rival_score, _ = _child_scores(pool_scores, frontier, log_probs, rival, CHILDREN, K)
        rank += _beaten_by(score, child, rival_score, rival)
    tl.store(pool_scores + start + child, score, real)
    tl.store(pool_tokens + row * size + start + child, token, real)
    tl.store(pool_parents + row * size + start + child, parent, real)
    kept = real & (rank < WIDTH)
    tl.store(best + row * WIDTH + rank, start + child, kept)
    tl.store(origins + row * WIDTH + rank, child // K, kept)
    tl.store(best_tokens + row * WIDTH + rank, token, kept)


def grow_tree(
    pool: Candidates, start: int, frontier: Tensor, log_probs: Tensor, tokens: Tensor, width: int
) -> tuple[Tensor, Tensor, Tensor]:
    if not all(field.is_contiguous() for field in pool):
        raise ValueError("grow writes to the pool, which must be contiguous")
    batch, parents, k = tokens.shape
    children = parents * k
    width = min(width, children)
    best, origins, best_tokens = (tokens.new_empty(batch, width) for _ in range(3))
    launch(
        _grow_tree, (batch, triton.cdiv(children, MINE)),
        *pool, frontier.contiguous(), log_probs.contiguous(), tokens.contiguous(),
        best, origins, best_tokens, pool.scores.shape[1], start,
        children, k, width, MINE, min(next_pow2(children), RIVALS),
    )  # fmt: skip
    return best, origins, best_tokens


@triton.jit
def _rank(
    scores: tl.tensor, ranks: tl.tensor, order: tl.tensor,
    SIZE: tl.constexpr, MINE: tl.constexpr, RIVALS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    at = tl.program_id(0).to(tl.int64) * SIZE
    index = tl.program_id(1) * MINE + tl.arange(0, MINE)
    score = tl.load(scores + at + index, index < SIZE)
    rank = tl.zeros([MINE], tl.int32)
    for first in range(0, SIZE, RIVALS):
        rival = first + tl.arange(0, RIVALS)
        rival_score = tl.load(scores + at + rival, rival < SIZE, -float("inf"))
        rank += _beaten_by(score, index, rival_score, rival)
    tl.store(ranks + at + index, rank, index < SIZE)
    tl.store(order + at + rank, index, index < SIZE)


@triton.jit
def _assemble(
    pool_tokens: tl.tensor, pool_parents: tl.tensor, pool_scores: tl.tensor, ranks: tl.tensor,
    order: tl.tensor, tokens: tl.tensor, parents: tl.tensor, depths: tl.tensor, valid: tl.tensor,
    mask: tl.tensor, draft_probs: tl.tensor, SIZE: tl.constexpr, NODES: tl.constexpr,
    MAX_DEPTH: tl.constexpr, MINE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    row = tl.program_id(0).to(tl.int64)
    at, node = row * SIZE, tl.program_id(1) * MINE + tl.arange(0, MINE)
    real, others = node < NODES, tl.arange(0, BLOCK)[None, :]
    candidate = tl.load(order + at + node, real, 0)
    score = tl.load(pool_scores + at + candidate)
    used = score > -float("inf")
    ancestor = tl.where(used, tl.load(pool_parents + at + candidate), 0)
    place = row * NODES + node
    tl.store(tokens + place, tl.load(pool_tokens + at + candidate), real)
    tl.store(parents + place, tl.load(ranks + at + ancestor), real)
    tl.store(valid + place, used, real)
    given_parent = tl.exp(score - tl.load(pool_scores + at + ancestor))
    tl.store(draft_probs + place, tl.where(used, given_parent, 0.0), real)
    sees = others == node[:, None]
    for _ in range(MAX_DEPTH):
        sees |= others == tl.load(ranks + at + ancestor)[:, None]
        ancestor = tl.load(pool_parents + at + ancestor)
    tl.store(depths + place, tl.sum(sees.to(tl.int32), 1) - 1, real)
    tl.store(mask + place[:, None] * NODES + others, sees, real[:, None] & (others < NODES))


def select_tree(pool: Candidates, nodes: int, max_depth: int) -> Tree:
    pool = Candidates(*(field.contiguous() for field in pool))
    batch, size = pool.scores.shape
    ranks, order = (pool.tokens.new_empty(batch, size, dtype=torch.int32) for _ in range(2))
    tokens, parents, depths = (pool.tokens.new_empty(batch, nodes) for _ in range(3))
    valid = torch.empty_like(tokens, dtype=torch.bool)
    mask, draft_probs = valid.new_empty(batch, nodes, nodes), pool.scores.new_empty(batch, nodes)
    tree = Tree(tokens, parents, depths, valid, mask, draft_probs)
    rivals, mine = min(next_pow2(size), 8 * RIVALS), MINE // 2  # as a rule, all in one read
    launch(_rank, (batch, triton.cdiv(size, mine)), pool.scores, ranks, order, size, mine, rivals)
    launch(
        _assemble,
        (batch, triton.cdiv(nodes, MINE)),
        *pool,
        ranks,
        order,
        *tree,
        size,
        nodes,
        max_depth,
        MINE,
        next_pow2(nodes),
    )
    return tree


@triton.jit
def _tree_kv_span(
    mask: tl.tensor, lengths: tl.tensor, ends: tl.tensor, recent: tl.tensor, NODES: tl.constexpr,
    WINDOW: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    at, others = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    length = tl.load(lengths + at // NODES)
    above = tl.load(mask + at * NODES + others, others < NODES, 0).to(tl.int32)
    order, first = tl.cumsum(above, 0) * above, tl.sum(above) - WINDOW
    depths = first + tl.arange(0, WINDOW)
    nodes = tl.max(tl.where(order[None, :] == depths[:, None] + 1, others[None, :], 0), 1)
    tl.store(
        recent + at * WINDOW + tl.arange(0, WINDOW), length + tl.where(depths > 0, nodes, depths)
    )
    tl.store(ends + at, tl.maximum(length + first, 0))


def tree_kv_span(mask: Tensor, lengths: Tensor, window: int) -> KVSpan:
    batch, nodes, _ = mask.shape
    ends = lengths.new_empty(batch, nodes)
    recent = lengths.new_empty(batch, nodes, window, dtype=torch.int32)
    launch(
        _tree_kv_span, (batch * nodes,), mask.contiguous(), lengths.contiguous(), ends, recent,
        nodes, window, next_pow2(nodes), num_warps=min(max(next_pow2(nodes) // 64, 1), 8),
    )  # fmt: skip
    return KVSpan(ends, recent=recent)
