"""Flash attention over a KV cache, with the query heads of one KV head packed into one tile.

A tree's nodes share the turns over the verified text. Their recent positions, which is where their
texts differ, are gathered in text order for one more turn. So each sum runs over a node's text in
an order that depends on its position alone, and what a node does not see adds an exact zero.
"""

import triton
import triton.language as tl

from drafthead.kernels.fused.common import Int, sum_over_warps
from drafthead.kernels.fused.runtime.pdl import pdl_sync, pdl_wait, prefetch_l2


@triton.jit(do_not_specialize=["nodes", "owned", "end_row", "end_node", "capacity"])
def attend(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, ends: tl.tensor, firsts: tl.tensor,
    recent: tl.tensor, own: tl.tensor, out: tl.tensor, log_sums: tl.tensor,
    q_row: Int, q_node: Int, q_head: Int, k_row: Int, k_head: Int, k_slot: Int,
    v_row: Int, v_head: Int, v_slot: Int, end_row: Int, end_node: Int,
    nodes: Int, owned: Int, capacity: Int, scale: float, WINDOW: tl.constexpr, SPAN: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, QUERIES: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
    LANES: tl.constexpr, AHEAD: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    query = tl.program_id(1) * QUERIES + tl.arange(0, BLOCK_Q)
    real = (query < nodes * GROUP) & (tl.arange(0, BLOCK_Q) < QUERIES)
    node, head = tl.minimum(query // GROUP, nodes - 1), kv_head * GROUP + query % GROUP
    dims = tl.arange(0, BLOCK_D)[None, :]
    q += row * q_row + node[:, None].to(tl.int64) * q_node + head[:, None] * q_head
    keys += row * k_row + kv_head * k_head
    values += row * v_row + kv_head * v_head
    if AHEAD and PDL:  # since the last step, the weights have pushed the text out of L2
        guess = tl.load(ends + row * end_row, volatile=True)  # perhaps not yet written
        near = tl.minimum(
            tl.arange(0, AHEAD), tl.minimum(tl.maximum(guess, 0) + WINDOW, capacity - 1)
        )[:, None]
        lines = tl.arange(0, (BLOCK_D + 63) // 64)[None, :] * 64
        prefetch_l2(keys + near * k_slot + lines, PDL)
        prefetch_l2(values + near * v_slot + lines, PDL)
    pdl_wait(PDL)

    # With LANES, each warp has a share of every turn and sums of its own, on one more axis.
    ways: tl.constexpr = max(LANES, 1)
    place, lane = tl.arange(0, BLOCK_S // ways), tl.arange(0, LANES)[:, None, None] if LANES else 0
    down = place[:, None] + lane * (BLOCK_S // ways)
    across = place[None, :] + lane * (BLOCK_S // ways)
    end = tl.load(ends + row * end_row + node[:, None] * end_node).to(tl.int32)
    if firsts is not None:
        first = tl.load(firsts + row * nodes + node[:, None]).to(tl.int32)
    if recent is not None:
        each: tl.constexpr = WINDOW // ways
        base = tl.program_id(1) * (QUERIES // GROUP)
        last = tl.minimum(base + QUERIES // GROUP, nodes)
        recent += row * nodes * WINDOW + lane * each
        lister = base + place[:, None] // each
        listed = tl.load(recent + lister * WINDOW + place[:, None] % each, lister < last, -1)
        lister = base + place[None, :] // each
        there = tl.load(recent + lister * WINDOW + place[None, :] % each, lister < last, -1) >= 0
        mine = there & (lister == node[:, None])
    queries = tl.load(q + dims + lane * 0, dims < SIZE, 0.0)
    begin, stop = 0 if firsts is None else tl.min(first), tl.max(end)
    span = SPAN if SPAN else tl.cdiv(stop - begin, splits * BLOCK_S) * BLOCK_S
    begin += split * span
    stop = tl.minimum(stop, begin + span)
    listing = 0 if recent is None else (split == 0).to(tl.int32)  # one turn before the others

    acc = tl.zeros(queries.shape, tl.float32)
    total = tl.zeros([LANES, BLOCK_Q, 1] if LANES else [BLOCK_Q, 1], tl.float32)
    top = total - 1e30  # finite, for a split that sees nothing
    for start in range(begin - listing * BLOCK_S, stop, BLOCK_S):
        slots, sees = tl.where(start + down < stop, start + down, -1), start + across < end
        if firsts is not None:
            sees &= start + across >= first
        if recent is not None:
            slots, sees = (
                tl.where(start < begin, listed, slots),
                tl.where(start < begin, mine, sees),
            )
        k = tl.load(keys + slots * k_slot + dims, (slots >= 0) & (dims < SIZE), 0.0)
        v = tl.load(values + slots * v_slot + dims, (slots >= 0) & (dims < SIZE), 0.0)
        scores = tl.dot(queries, k.permute(0, 2, 1) if LANES else k.T, input_precision=PRECISION)
        scores = tl.where(sees, scores * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, -1, keep_dims=True))
        weights, decay = tl.exp2(scores - new_top), tl.exp2(top - new_top)
        total = total * decay + tl.sum(weights, -1, keep_dims=True)
        acc = tl.dot(weights.to(v.dtype), v, acc * decay, input_precision=PRECISION)
        top = new_top
    if LANES:
        lane_top, top = top, tl.max(top, 0)
        share = tl.exp2(lane_top - top)
        acc, total = sum_over_warps(acc * share), tl.sum(total * share, 0)

    if own is not None:
        wide = tl.load(q + dims, dims < SIZE, 0.0).to(tl.float32)
        for index in range(split, owned, splits):
            at = (((row * nodes + node[:, None]) * owned + index) * 2 * KV_HEADS + kv_head) * SIZE
            own_k = tl.load(own + at + dims, dims < SIZE, 0.0).to(tl.float32)
            own_v = tl.load(own + at + KV_HEADS * SIZE + dims, dims < SIZE, 0.0).to(tl.float32)
            score = tl.sum(wide * own_k, 1, keep_dims=True) * scale
            own_top = tl.maximum(top, score)
            weight, own_decay = tl.exp2(score - own_top), tl.exp2(top - own_top)
            total, top = total * own_decay + weight, own_top
            acc = acc * own_decay + weight * own_v

    total = tl.maximum(total, 1e-30)
    result = (((row * nodes + node) * KV_HEADS * GROUP + head) * splits + split)[:, None]
    tl.store(out + result * SIZE + dims, acc * (1 / total), real[:, None] & (dims < SIZE))
    if log_sums is not None:
        tl.store(log_sums + result, top + tl.log2(total), real[:, None])


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    parts: tl.tensor, log_sums: tl.tensor, out: tl.tensor, splits: Int,
    SIZE: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Sixteen at a time, so that empty splits at the end change no bit."""
    pdl_sync(PDL)
    query, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    top, total, merged = -1e30, 0.0, tl.zeros([BLOCK_D], tl.float32)
    for start in range(0, splits, 16):
        split = start + tl.arange(0, 16)
        places, inside = query * splits + split, (split < splits)[:, None] & (dims < SIZE)[None, :]
        logs = tl.load(log_sums + places, split < splits, -float("inf"))
        part = tl.load(parts + places[:, None] * SIZE + dims[None, :], inside, 0.0)
        new_top = tl.maximum(top, tl.max(logs))
        weights, decay = tl.exp2(logs - new_top), tl.exp2(top - new_top)
        merged = merged * decay + tl.sum(part * weights[:, None], 0)
        top, total = new_top, total * decay + tl.sum(weights)
    tl.store(out + query * SIZE + dims, tl.div_rn(merged, total), dims < SIZE)
