"""Context lookup (n-gram drafting): finding continuations, and adding them to the candidates."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, next_pow2
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Candidates, History
from drafthead.kernels.twins.lookup import MAX_NGRAM

BLOCK = 512


@triton.jit(do_not_specialize=["slots", "roots"])
def _find_chains_kernel(
    tokens: tl.tensor, firsts: tl.tensor, root_slots: tl.tensor, chains: tl.tensor,
    match_lengths: tl.tensor, slots: Int, roots: Int, CHAINS: tl.constexpr, LENGTH: tl.constexpr,
    MAX_NGRAM: tl.constexpr, BLOCK: tl.constexpr, BLOCK_LENGTH: tl.constexpr,
    BLOCK_CHAINS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    tree = tl.program_id(0).to(tl.int64)
    tokens += tree // roots * slots
    first, root = tl.load(firsts + tree).to(tl.int32), tl.load(root_slots + tree).to(tl.int32)
    # The best matches so far, each as the key `match length * slots + end`, and its next token.
    ranks = tl.arange(0, BLOCK_CHAINS)
    best, best_next = tl.zeros([BLOCK_CHAINS], tl.int32), tl.zeros([BLOCK_CHAINS], tl.int32)
    for start in range(first, root, BLOCK):
        end = start + tl.arange(0, BLOCK)
        matching, matched = end < root, tl.zeros([BLOCK], tl.int32)
        next_token = tl.load(tokens + end + 1, matching, 0).to(tl.int32)
        for back in tl.static_range(MAX_NGRAM):
            mask = (end < root) & (end - back >= first)
            wanted = tl.load(tokens + tl.maximum(root - back, 0))
            matching &= mask & (tl.load(tokens + end - back, mask, 0) == wanted)
            matched += matching.to(tl.int32)
        keys = tl.where(matched > 0, matched * slots + end, 0)
        old, old_next = best, best_next
        for rank in tl.static_range(CHAINS):
            key = tl.maximum(tl.max(keys), tl.max(old))
            token = tl.load(tokens + key % slots + 1, key > 0, -1).to(tl.int32)
            best = tl.where(ranks == rank, key, best)
            best_next = tl.where(ranks == rank, token, best_next)
            keys, old = tl.where(next_token == token, 0, keys), tl.where(old_next == token, 0, old)

    chain, offs = tree * CHAINS + ranks, tl.arange(0, BLOCK_LENGTH)[None, :]
    match_end = (best % slots)[:, None]
    slot = tl.where(best[:, None] > 0, match_end + 1 + offs % tl.maximum(root - match_end, 1), root)
    out_mask = (ranks[:, None] < CHAINS) & (offs < LENGTH)
    tl.store(chains + chain[:, None] * LENGTH + offs, tl.load(tokens + slot), out_mask)
    tl.store(match_lengths + chain, best // slots, ranks < CHAINS)


def find_chains(history: History, num_chains: int, length: int) -> tuple[Tensor, Tensor]:
    tokens, first, root = (field.contiguous() for field in history)
    chains = tokens.new_empty(root.numel(), num_chains, length)
    match_lengths = tokens.new_empty(root.numel(), num_chains)
    launch(
        _find_chains_kernel, (root.numel(),),
        tokens, first, root, chains, match_lengths, tokens.shape[1], root.shape[1],
        num_chains, length, MAX_NGRAM, BLOCK, next_pow2(length), next_pow2(num_chains),
    )  # fmt: skip
    return chains, match_lengths


@triton.jit
def _offer_chains_kernel(
    pool_tokens: tl.tensor, pool_parents: tl.tensor, pool_scores: tl.tensor, chains: tl.tensor,
    match_lengths: tl.tensor, pseudocount: float, POOL_SIZE: tl.constexpr, CHAINS: tl.constexpr,
    LENGTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    tree, k = tl.program_id(0).to(tl.int64), tl.program_id(1)
    drafted: tl.constexpr = POOL_SIZE - CHAINS * LENGTH
    index, offs = tl.arange(0, BLOCK), tl.arange(0, triton.next_power_of_2(LENGTH))
    pool_scores += tree * POOL_SIZE
    chains += (tree * CHAINS + k) * LENGTH
    tokens = tl.load(pool_tokens + tree * POOL_SIZE + index, (index > 0) & (index < drafted), -1)
    tokens = tokens.to(tl.int32)
    parents = tl.load(pool_parents + tree * POOL_SIZE + index, index < drafted, 0).to(tl.int32)
    m = tl.load(match_lengths + tree * CHAINS + k).to(tl.float32)
    new_index = drafted + k * LENGTH + offs
    new_parents = new_index - 1
    score = tl.where(m > 0, -tl.log(k + 1.0), -float("inf"))
    # Walk down the drafter's nodes for as long as the chain shares them. The rest of it is new.
    node, shared = 0, 0
    while (node < POOL_SIZE) & (shared < LENGTH):
        new_parents = tl.where(offs == shared, node, new_parents)
        same = (parents == node) & (tokens == tl.load(chains + shared).to(tl.int32))
        node = tl.min(tl.where(same, index, POOL_SIZE))
        if node < POOL_SIZE:
            if m > 0:
                score += tl.log((m + shared) / (m + shared + pseudocount))
                score = tl.maximum(score, tl.load(pool_scores + node))
                tl.store(pool_scores + node, score)
            shared += 1
    probs = tl.where(offs < shared, 1.0, (m + offs) / (m + offs + pseudocount))
    scores = score + tl.cumsum(tl.log(tl.where(m > 0, probs, 1.0)), 0)
    mask = offs < LENGTH
    tl.store(pool_tokens + tree * POOL_SIZE + new_index, tl.load(chains + offs, mask), mask)
    tl.store(pool_parents + tree * POOL_SIZE + new_index, new_parents, mask)
    tl.store(pool_scores + new_index, tl.where(offs < shared, -float("inf"), scores), mask)


def offer_chains(
    pool: Candidates, chains: Tensor, match_lengths: Tensor, pseudocount: float
) -> None:
    if not all(field.is_contiguous() for field in pool):
        raise ValueError("offer_chains writes to the pool in place, so it must be contiguous.")
    (trees, num_chains, length), pool_size = chains.shape, pool.tokens.shape[1]
    block = next_pow2(pool_size)
    launch(
        _offer_chains_kernel, (trees, num_chains),
        *pool, chains.contiguous(), match_lengths.contiguous(), float(pseudocount),
        pool_size, num_chains, length, block, num_warps=min(max(block // 512, 1), 32),
    )  # fmt: skip
