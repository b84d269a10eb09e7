"""FlashAttention over a KV cache, with the query heads of one KV head packed into one tile.

A tree's nodes share the KV tiles of the verified prefix, and get one more tile. With `tree_mask`,
that holds all the nodes. With `recent`, it gathers each node's most recent positions in sequence
order. That serves fewer nodes, but the order in which a node's keys are summed then depends on
their positions alone, and a masked key adds an exact zero.

Scores are in base 2, and so is the log-sum-exp (`lse`).
"""

import triton
import triton.language as tl

from drafthead.kernels.fused.common import Int, sum_over_warps
from drafthead.kernels.fused.runtime.pdl import pdl_sync, pdl_wait, prefetch_l2


@triton.jit
def _split_size(slots: Int, splits: Int, FIXED: tl.constexpr, BLOCK_S: tl.constexpr) -> Int:
    return FIXED if FIXED else tl.cdiv(slots, splits * BLOCK_S) * BLOCK_S


@triton.jit(do_not_specialize=["nodes", "num_extra", "end_stride_b", "end_stride_n", "capacity"])
def attention_kernel(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, ends: tl.tensor, firsts: tl.tensor,
    recent: tl.tensor, tree_mask: tl.tensor, extra_kv: tl.tensor, out: tl.tensor, lse: tl.tensor,
    q_stride_b: Int, q_stride_n: Int, q_stride_h: Int,
    k_stride_b: Int, k_stride_h: Int, k_stride_s: Int,
    v_stride_b: Int, v_stride_h: Int, v_stride_s: Int,
    end_stride_b: Int, end_stride_n: Int, nodes: Int, num_extra: Int, capacity: Int, scale: float,
    NUM_RECENT: tl.constexpr, FIXED_SPLIT_SIZE: tl.constexpr, KV_HEADS: tl.constexpr,
    GQA: tl.constexpr, D: tl.constexpr, TILE_QUERIES: tl.constexpr,
    BLOCK_Q: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_D: tl.constexpr, PRECISION: tl.constexpr,
    WARP_SLICES: tl.constexpr, PREFETCH_SLOTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (B * KV heads, query tiles, KV splits). GQA is the query heads of a KV head."""
    seq = (tl.program_id(0) // KV_HEADS).to(tl.int64)
    kv_head = (tl.program_id(0) % KV_HEADS).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    query = tl.program_id(1) * TILE_QUERIES + tl.arange(0, BLOCK_Q)
    q_mask = (query < nodes * GQA) & (tl.arange(0, BLOCK_Q) < TILE_QUERIES)
    node, head = tl.minimum(query // GQA, nodes - 1), kv_head * GQA + query % GQA
    dims = tl.arange(0, BLOCK_D)[None, :]
    q += seq * q_stride_b + node[:, None].to(tl.int64) * q_stride_n + head[:, None] * q_stride_h
    keys += seq * k_stride_b + kv_head * k_stride_h
    values += seq * v_stride_b + kv_head * v_stride_h
    if PREFETCH_SLOTS and PDL:  # since the last step, the weights have evicted the cache from L2
        end_hint = tl.load(ends + seq * end_stride_b, volatile=True)  # may not be written yet
        end_hint = tl.minimum(tl.maximum(end_hint, 0), capacity).to(tl.int32)
        own_first = split * _split_size(end_hint, splits, FIXED_SPLIT_SIZE, BLOCK_S)
        prefetched = tl.minimum(
            own_first + tl.arange(0, PREFETCH_SLOTS),
            tl.minimum(end_hint + NUM_RECENT, capacity - 1),
        )[:, None]
        lines = tl.arange(0, (BLOCK_D + 63) // 64)[None, :] * 64
        prefetch_l2(keys + prefetched * k_stride_s + lines, PDL)
        prefetch_l2(values + prefetched * v_stride_s + lines, PDL)
    pdl_wait(PDL)

    # With WARP_SLICES, each warp runs its own online softmax over a slice of every KV tile, and
    # tensors get a leading axis for the warp.
    slices: tl.constexpr = max(WARP_SLICES, 1)
    in_slice = tl.arange(0, BLOCK_S // slices)
    warp = tl.arange(0, WARP_SLICES)[:, None, None] if WARP_SLICES else 0
    kv_rows = in_slice[:, None] + warp * (BLOCK_S // slices)
    score_cols = in_slice[None, :] + warp * (BLOCK_S // slices)
    end = tl.load(ends + seq * end_stride_b + node[:, None] * end_stride_n).to(tl.int32)
    if firsts is not None:
        first = tl.load(firsts + seq * nodes + node[:, None]).to(tl.int32)
    if recent is not None:  # the gathered tile has the recent slots of each of this tile's nodes
        per_slice: tl.constexpr = NUM_RECENT // slices
        first_node = tl.program_id(1) * (TILE_QUERIES // GQA)
        end_node = tl.minimum(first_node + TILE_QUERIES // GQA, nodes)
        recent += seq * nodes * NUM_RECENT + warp * per_slice
        owner = first_node + in_slice[:, None] // per_slice
        recent_slots = tl.load(
            recent + owner * NUM_RECENT + in_slice[:, None] % per_slice, owner < end_node, -1
        )
        owner = first_node + in_slice[None, :] // per_slice
        recent_cols = tl.load(
            recent + owner * NUM_RECENT + in_slice[None, :] % per_slice, owner < end_node, -1
        )
        recent_mask = (recent_cols >= 0) & (owner == node[:, None])
    if tree_mask is not None:  # the nodes follow the prefix, which ends at the same slot for all
        root = tl.load(ends + seq * end_stride_b).to(tl.int32)
        recent_slots = tl.where(kv_rows < nodes, root + kv_rows, -1)
        tree_mask += (seq * nodes + node[:, None]) * nodes
        recent_mask = tl.load(tree_mask + score_cols, score_cols < nodes, False)
    is_tree: tl.constexpr = recent is not None or tree_mask is not None
    queries = tl.load(q + dims + warp * 0, dims < D, 0.0)
    lo, hi = 0 if firsts is None else tl.min(first), tl.max(end)
    size = _split_size(hi - lo, splits, FIXED_SPLIT_SIZE, BLOCK_S)
    lo += split * size
    hi = tl.minimum(hi, lo + size)
    tree_tiles = (split == 0).to(tl.int32) if is_tree else 0  # it runs first, at start < lo

    acc = tl.zeros(queries.shape, tl.float32)
    row_sum = tl.zeros([WARP_SLICES, BLOCK_Q, 1] if WARP_SLICES else [BLOCK_Q, 1], tl.float32)
    row_max = row_sum - 1e30  # finite, for a split whose keys are all masked
    for start in range(lo - tree_tiles * BLOCK_S, hi, BLOCK_S):
        slots = tl.where(start + kv_rows < hi, start + kv_rows, -1)
        mask = start + score_cols < end
        if firsts is not None:
            mask &= start + score_cols >= first
        if is_tree:
            slots = tl.where(start < lo, recent_slots, slots)
            mask = tl.where(start < lo, recent_mask, mask)
        k = tl.load(keys + slots * k_stride_s + dims, (slots >= 0) & (dims < D), 0.0)
        v = tl.load(values + slots * v_stride_s + dims, (slots >= 0) & (dims < D), 0.0)
        k_t = k.permute(0, 2, 1) if WARP_SLICES else k.T
        scores = tl.dot(queries, k_t, input_precision=PRECISION)
        scores = tl.where(mask, scores * scale, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, -1, keep_dims=True))
        p, rescale = tl.exp2(scores - new_max), tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(p, -1, keep_dims=True)
        acc = tl.dot(p.to(v.dtype), v, acc * rescale, input_precision=PRECISION)
        row_max = new_max
    if WARP_SLICES:
        warp_max, row_max = row_max, tl.max(row_max, 0)
        warp_scale = tl.exp2(warp_max - row_max)
        acc, row_sum = sum_over_warps(acc * warp_scale), tl.sum(row_sum * warp_scale, 0)

    if extra_kv is not None:
        q32 = tl.load(q + dims, dims < D, 0.0).to(tl.float32)
        for i in range(split, num_extra, splits):
            offs = (((seq * nodes + node[:, None]) * num_extra + i) * 2 * KV_HEADS + kv_head) * D
            extra_k = tl.load(extra_kv + offs + dims, dims < D, 0.0).to(tl.float32)
            extra_v = tl.load(extra_kv + offs + KV_HEADS * D + dims, dims < D, 0.0).to(tl.float32)
            score = tl.sum(q32 * extra_k, 1, keep_dims=True) * scale
            extra_max = tl.maximum(row_max, score)
            extra_p, extra_rescale = tl.exp2(score - extra_max), tl.exp2(row_max - extra_max)
            row_sum, row_max = row_sum * extra_rescale + extra_p, extra_max
            acc = acc * extra_rescale + extra_p * extra_v

    row_sum = tl.maximum(row_sum, 1e-30)
    out_row = (((seq * nodes + node) * KV_HEADS * GQA + head) * splits + split)[:, None]
    tl.store(out + out_row * D + dims, acc * (1 / row_sum), q_mask[:, None] & (dims < D))
    if lse is not None:
        tl.store(lse + out_row, row_max + tl.log2(row_sum), q_mask[:, None])


@triton.jit(do_not_specialize=["splits"])
def merge_splits_kernel(
    partials: tl.tensor, lse: tl.tensor, out: tl.tensor, splits: Int,
    D: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """Flash-Decoding's reduction. Always 16 splits at a time, so that empty ones change no bit."""
    pdl_sync(PDL)
    query, dims = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    row_max, row_sum, acc = -1e30, 0.0, tl.zeros([BLOCK_D], tl.float32)
    for start in range(0, splits, 16):
        split = start + tl.arange(0, 16)
        rows, mask = query * splits + split, (split < splits)[:, None] & (dims < D)[None, :]
        split_lse = tl.load(lse + rows, split < splits, -float("inf"))
        partial = tl.load(partials + rows[:, None] * D + dims[None, :], mask, 0.0)
        new_max = tl.maximum(row_max, tl.max(split_lse))
        weights, rescale = tl.exp2(split_lse - new_max), tl.exp2(row_max - new_max)
        acc = acc * rescale + tl.sum(partial * weights[:, None], 0)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(weights)
    tl.store(out + query * D + dims, tl.div_rn(acc, row_sum), dims < D)
