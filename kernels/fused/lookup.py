"""Context lookup in two launches."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, next_pow2
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Candidates, History
from drafthead.kernels.twins.lookup import LONGEST_MATCH

BLOCK = 512


@triton.jit(do_not_specialize=["slots", "roots"])
def _find_chains(
    text: tl.tensor, firsts: tl.tensor, root_slots: tl.tensor, found: tl.tensor,
    lengths: tl.tensor, slots: Int, roots: Int, CHAINS: tl.constexpr, LENGTH: tl.constexpr,
    LONGEST: tl.constexpr, BLOCK: tl.constexpr, BLOCK_LENGTH: tl.constexpr,
    BLOCK_CHAINS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    tree = tl.program_id(0).to(tl.int64)
    text += tree // roots * slots
    first, root = tl.load(firsts + tree).to(tl.int32), tl.load(root_slots + tree).to(tl.int32)
    # The best so far, each as matched * slots + end, with the token that follows it.
    ranks = tl.arange(0, BLOCK_CHAINS)
    best, best_next = tl.zeros([BLOCK_CHAINS], tl.int32), tl.zeros([BLOCK_CHAINS], tl.int32)
    for start in range(first, root, BLOCK):
        end = start + tl.arange(0, BLOCK)
        alive, matched = end < root, tl.zeros([BLOCK], tl.int32)
        follows = tl.load(text + end + 1, alive, 0).to(tl.int32)
        for back in tl.static_range(LONGEST):
            inside = (end < root) & (end - back >= first)
            wanted = tl.load(text + tl.maximum(root - back, 0))
            alive &= inside & (tl.load(text + end - back, inside, 0) == wanted)
            matched += alive.to(tl.int32)
        keys = tl.where(matched > 0, matched * slots + end, 0)
        old, old_next = best, best_next
        for rank in tl.static_range(CHAINS):
            key = tl.maximum(tl.max(keys), tl.max(old))
            token = tl.load(text + key % slots + 1, key > 0, -1).to(tl.int32)
            best = tl.where(ranks == rank, key, best)
            best_next = tl.where(ranks == rank, token, best_next)
            keys, old = tl.where(follows == token, 0, keys), tl.where(old_next == token, 0, old)

    chain, ahead = tree * CHAINS + ranks, tl.arange(0, BLOCK_LENGTH)[None, :]
    last = (best % slots)[:, None]
    at = tl.where(best[:, None] > 0, last + 1 + ahead % tl.maximum(root - last, 1), root)
    kept = (ranks[:, None] < CHAINS) & (ahead < LENGTH)
    tl.store(found + chain[:, None] * LENGTH + ahead, tl.load(text + at), kept)
    tl.store(lengths + chain, best // slots, ranks < CHAINS)


def find_chains(history: History, chains: int, length: int) -> tuple[Tensor, Tensor]:
    tokens, first, root = (field.contiguous() for field in history)
    found = tokens.new_empty(root.numel(), chains, length)
    matched = tokens.new_empty(root.numel(), chains)
    launch(
        _find_chains, (root.numel(),),
        tokens, first, root, found, matched, tokens.shape[1], root.shape[1],
        chains, length, LONGEST_MATCH, BLOCK, next_pow2(length), next_pow2(chains),
    )  # fmt: skip
    return found, matched


@triton.jit
def _offer_chains(
    pool_tokens: tl.tensor, pool_parents: tl.tensor, pool_scores: tl.tensor, chains: tl.tensor,
    matched: tl.tensor, doubt: float, SIZE: tl.constexpr, CHAINS: tl.constexpr,
    LENGTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    tree, k = tl.program_id(0).to(tl.int64), tl.program_id(1)
    drafted: tl.constexpr = SIZE - CHAINS * LENGTH
    index, links = tl.arange(0, BLOCK), tl.arange(0, triton.next_power_of_2(LENGTH))
    pool_scores += tree * SIZE
    chains += (tree * CHAINS + k) * LENGTH
    tokens = tl.load(pool_tokens + tree * SIZE + index, (index > 0) & (index < drafted), -1).to(
        tl.int32
    )
    parents = tl.load(pool_parents + tree * SIZE + index, index < drafted, 0).to(tl.int32)
    m = tl.load(matched + tree * CHAINS + k).to(tl.float32)
    places = drafted + k * LENGTH + links
    own_parents = places - 1
    score = tl.where(m > 0, -tl.log(k + 1.0), -float("inf"))
    # Follow the chain through the head's nodes. Once it has left them, all the rest is new.
    node, shared = 0, 0
    while (node < SIZE) & (shared < LENGTH):
        own_parents = tl.where(links == shared, node, own_parents)
        same = (parents == node) & (tokens == tl.load(chains + shared).to(tl.int32))
        node = tl.min(tl.where(same, index, SIZE))
        if node < SIZE:
            if m > 0:
                score += tl.log((m + shared) / (m + shared + doubt))
                score = tl.maximum(score, tl.load(pool_scores + node))
                tl.store(pool_scores + node, score)
            shared += 1
    chances = tl.where(links < shared, 1.0, (m + links) / (m + links + doubt))
    scores = score + tl.cumsum(tl.log(tl.where(m > 0, chances, 1.0)), 0)
    real = links < LENGTH
    tl.store(pool_tokens + tree * SIZE + places, tl.load(chains + links, real), real)
    tl.store(pool_parents + tree * SIZE + places, own_parents, real)
    tl.store(pool_scores + places, tl.where(links < shared, -float("inf"), scores), real)


def offer_chains(pool: Candidates, chains: Tensor, matched: Tensor, doubt: float) -> None:
    if not all(field.is_contiguous() for field in pool):
        raise ValueError("offer_chains writes to the pool, which must be contiguous")
    (trees, count, length), size = chains.shape, pool.tokens.shape[1]
    launch(
        _offer_chains, (trees, count),
        *pool, chains.contiguous(), matched.contiguous(), float(doubt),
        size, count, length, next_pow2(size), num_warps=min(max(next_pow2(size) // 512, 1), 32),
    )  # fmt: skip
