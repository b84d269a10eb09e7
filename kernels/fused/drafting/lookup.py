"""Context lookup (n-gram drafting): finding continuations, and adding them to the candidates."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, next_pow2, require_in_place
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Candidates, History
from drafthead.kernels.twins.drafting.lookup import LEAST_SHARE, MAX_NGRAM

BLOCK = 512


@triton.jit
def _best_matches(keys: tl.tensor, CHAINS: tl.constexpr, BLOCK_CHAINS: tl.constexpr) -> tl.tensor:
    """The largest keys with distinct next tokens, in order.

    A key has `match length * slots + end` in its high half, and the next token in its low half.
    0 is no match.
    """
    ranks, best = tl.arange(0, BLOCK_CHAINS), tl.zeros([BLOCK_CHAINS], tl.int64)
    for rank in tl.static_range(CHAINS):
        key = tl.max(keys)
        best = tl.where(ranks == rank, key, best)
        keys = tl.where(keys.to(tl.int32) == key.to(tl.int32), 0, keys)
    return best


@triton.jit(do_not_specialize=["slots", "roots"])
def _match_kernel(
    tokens: tl.tensor, firsts: tl.tensor, root_slots: tl.tensor, matches: tl.tensor, slots: Int,
    roots: Int, CHAINS: tl.constexpr, MAX_NGRAM: tl.constexpr, BLOCK: tl.constexpr,
    BLOCK_CHAINS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Each block of a text has a program, so that a long text is searched in parallel."""
    pdl_sync(PDL)
    tree, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    tokens += tree // roots * slots
    first, root = tl.load(firsts + tree).to(tl.int32), tl.load(root_slots + tree).to(tl.int32)
    start, best = first + block * BLOCK, tl.zeros([BLOCK_CHAINS], tl.int64)
    if start < root:
        end = start + tl.arange(0, BLOCK)
        matching, matched = end < root, tl.zeros([BLOCK], tl.int64)
        next_token = tl.load(tokens + end + 1, matching, 0)
        for back in tl.static_range(MAX_NGRAM):
            mask = (end < root) & (end - back >= first)
            wanted = tl.load(tokens + tl.maximum(root - back, 0))
            matching &= mask & (tl.load(tokens + end - back, mask, 0) == wanted)
            matched += matching.to(tl.int64)
        keys = tl.where(matched > 0, (matched * slots + end) << 32 | next_token, 0)
        best = _best_matches(keys, CHAINS, BLOCK_CHAINS)
    ranks = tl.arange(0, BLOCK_CHAINS)
    tl.store(matches + (tree * tl.num_programs(1) + block) * CHAINS + ranks, best, ranks < CHAINS)


@triton.jit(do_not_specialize=["slots", "roots", "count"])
def _copy_chains_kernel(
    tokens: tl.tensor, root_slots: tl.tensor, matches: tl.tensor, chains: tl.tensor,
    match_lengths: tl.tensor, slots: Int, roots: Int, count: Int, CHAINS: tl.constexpr,
    LENGTH: tl.constexpr, BLOCK: tl.constexpr, BLOCK_LENGTH: tl.constexpr,
    BLOCK_CHAINS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    tree = tl.program_id(0).to(tl.int64)
    tokens += tree // roots * slots
    root, index = tl.load(root_slots + tree).to(tl.int32), tl.arange(0, BLOCK)
    keys = tl.load(matches + tree * count + index, index < count, 0)
    best = (_best_matches(keys, CHAINS, BLOCK_CHAINS) >> 32).to(tl.int32)

    ranks, offs = tl.arange(0, BLOCK_CHAINS), tl.arange(0, BLOCK_LENGTH)[None, :]
    chain, match_end = tree * CHAINS + ranks, (best % slots)[:, None]
    slot = tl.where(best[:, None] > 0, match_end + 1 + offs % tl.maximum(root - match_end, 1), root)
    out_mask = (ranks[:, None] < CHAINS) & (offs < LENGTH)
    tl.store(chains + chain[:, None] * LENGTH + offs, tl.load(tokens + slot), out_mask)
    tl.store(match_lengths + chain, best // slots, ranks < CHAINS)


def find_chains(history: History, num_chains: int, length: int) -> tuple[Tensor, Tensor]:
    tokens, first, root = (field.contiguous() for field in history)
    trees, slots, roots = root.numel(), tokens.shape[1], root.shape[1]
    blocks, block_chains = triton.cdiv(slots, BLOCK), next_pow2(num_chains)
    matches = tokens.new_empty(trees, count := blocks * num_chains)
    launch(
        _match_kernel, (trees, blocks),
        tokens, first, root, matches, slots, roots, num_chains, MAX_NGRAM, BLOCK, block_chains,
    )  # fmt: skip
    chains = tokens.new_empty(trees, num_chains, length)
    match_lengths = tokens.new_empty(trees, num_chains)
    block = next_pow2(count, 128)  # one compiled kernel then serves up to 21,000 tokens of 3 chains
    launch(
        _copy_chains_kernel, (trees,),
        tokens, root, matches, chains, match_lengths, slots, roots, count,
        num_chains, length, block, next_pow2(length), block_chains, num_warps=min(block // 128, 8),
    )  # fmt: skip
    return chains, match_lengths


@triton.jit
def _offer_chains_kernel(
    pool_tokens: tl.tensor, pool_parents: tl.tensor, pool_scores: tl.tensor, chains: tl.tensor,
    match_lengths: tl.tensor, pseudocount: float, POOL_SIZE: tl.constexpr, CHAINS: tl.constexpr,
    LENGTH: tl.constexpr, LEAST_SHARE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    tree = tl.program_id(0).to(tl.int64)
    drafted: tl.constexpr = POOL_SIZE - CHAINS * LENGTH
    NEVER: tl.constexpr = -float("inf")
    index, offs = tl.arange(0, BLOCK), tl.arange(0, triton.next_power_of_2(LENGTH))
    pool_tokens += tree * POOL_SIZE
    pool_parents += tree * POOL_SIZE
    pool_scores += tree * POOL_SIZE
    is_child, mask = (index > 0) & (index < drafted), offs < LENGTH
    tokens = tl.load(pool_tokens + index, is_child, -1).to(tl.int32)
    parents = tl.load(pool_parents + index, is_child, -1).to(tl.int32)
    # One program takes all the chains, since each needs the scores from before any is raised.
    scores = tl.load(pool_scores + index, is_child, NEVER)
    scores = tl.where(scores > NEVER, scores, NEVER)  # for NaN
    for k in range(CHAINS):
        chain = chains + (tree * CHAINS + k) * LENGTH
        m = tl.load(match_lengths + tree * CHAINS + k).to(tl.int32)
        new_index = drafted + k * LENGTH + offs
        new_parents = new_index - 1
        # Walk down the head's nodes until the chain leaves them. The rest of it is new.
        node, i, score, before = 0, 0, 0.0, 0.0
        while (node < POOL_SIZE) & (i < LENGTH):
            new_parents = tl.where(offs == i, node, new_parents)
            children = parents == node
            same = children & (tokens == tl.load(chain + i).to(tl.int32))
            best = tl.max(tl.where(children, scores, NEVER))
            known = tl.max(tl.where(same, scores, NEVER))
            before = tl.where(before > NEVER, before, 0.0)
            top, own = tl.exp(best - before), tl.exp(known - before)
            chance = (m + i) / (m + i + pseudocount) / tl.where(i > 0, 1.0, (k + 1.0) * (k + 1.0))
            chance *= tl.minimum(tl.maximum(1 - top + own, LEAST_SHARE), 1.0)
            score = tl.maximum(score + tl.log(tl.maximum(chance, own)), known)
            node, before = tl.min(tl.where(same, index, POOL_SIZE)), known
            tl.store(pool_scores + node, score, (node < POOL_SIZE) & (m > 0))
            i += 1
        chances = tl.where(offs < i, 1.0, (m + offs) / (m + offs + pseudocount))
        is_new = (offs >= tl.where(node < POOL_SIZE, i, i - 1)) & (m > 0)
        new_scores = tl.where(is_new, score + tl.cumsum(tl.log(chances), 0), NEVER)
        tl.store(pool_tokens + new_index, tl.load(chain + offs, mask), mask)
        tl.store(pool_parents + new_index, new_parents, mask)
        tl.store(pool_scores + new_index, new_scores, mask)


def offer_chains(
    pool: Candidates, chains: Tensor, match_lengths: Tensor, pseudocount: float
) -> None:
    require_in_place("offer_chains", "pool", pool)
    (trees, num_chains, length), pool_size = chains.shape, pool.tokens.shape[1]
    block = next_pow2(pool_size)
    launch(
        _offer_chains_kernel, (trees,),
        *pool, chains.contiguous(), match_lengths.contiguous(), float(pseudocount),
        pool_size, num_chains, length, LEAST_SHARE, block,
        num_warps=min(max(block // 512, 1), 32),
    )  # fmt: skip
