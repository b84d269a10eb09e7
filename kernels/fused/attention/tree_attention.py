"""The attention op: its tile sizes, its KV splits for a long context, and its autograd function."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from drafthead.kernels.fused.attention.backward import attention_backward
from drafthead.kernels.fused.attention.forward import attention_kernel, merge_splits_kernel
from drafthead.kernels.fused.common import dot_precision, needs_grad, next_pow2, unit_stride
from drafthead.kernels.fused.runtime.hardware import NUM_SMS, has_wgmma, shared_memory
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.modes import INVARIANT
from drafthead.kernels.structs import KVSpan

MIN_SPLIT_SLOTS = 128
MAX_UNSPLIT_SLOTS = 512  # up to here, one pass is faster than a second launch to merge splits
INVARIANT_SPLIT_SLOTS = 1024
LONG_SLOTS = 4096
PREFETCH_SLOTS, SPLIT_PREFETCH_SLOTS = 512, 128


class Tiles(NamedTuple):
    block_q: int
    block_s: int
    num_warps: int
    warp_sliced: bool
    num_stages: int = 3


def _is_split(queries: int, slots: int, d: int) -> bool:
    """With one tile of queries and wide heads, the merge pays only for twice as many slots."""
    return slots > MAX_UNSPLIT_SLOTS * (2 if queries <= 16 and d > 64 else 1)


def _choose_tiles(queries: int, batch_heads: int, tree_nodes: int, slots: int, d: int) -> Tiles:
    """A small problem wants many programs and few iterations; a large one, to read the KV once.

    `queries` counts those of one KV head, `batch_heads` is B * KV heads, and `d` the head size.
    """
    if INVARIANT:
        return Tiles(16, 128, 8, warp_sliced=True)
    programs, is_split = batch_heads * triton.cdiv(queries, 16), _is_split(queries, slots, d)
    block_s = 128 if tree_nodes > 64 else 64  # so that one tile holds the tree
    if 16 < queries <= 32 and is_split and tree_nodes and d <= 64:
        return Tiles(32, 64, 4, warp_sliced=True)
    if queries > 16 and (is_split or programs > NUM_SMS * (1 if tree_nodes else 2)):
        if slots <= LONG_SLOTS or not tree_nodes:
            return Tiles(64, block_s, 4, warp_sliced=False)
        if queries >= 128 and d > 64:
            return Tiles(128, 128, 8, warp_sliced=False, num_stages=2)
        return Tiles(64, 128, 4, warp_sliced=False)
    if programs > NUM_SMS:
        return Tiles(16, 64, 4, warp_sliced=d > 64)
    if not (is_split or tree_nodes) and d <= 64:
        return Tiles(16, 256, 8, warp_sliced=True, num_stages=2)
    return Tiles(16, 128, 4 if is_split else 8, warp_sliced=True)


def _shared_bytes(tiles: Tiles, block_d: int, q: Tensor) -> int:
    """What Triton allocates: the pipeline's KV tiles, the queries, probabilities and mask."""
    wgmma = has_wgmma(q.device) and tiles.block_q >= 64 and q.dtype != torch.float32
    kv = (tiles.num_stages if wgmma else tiles.num_stages - 1) * 2 * tiles.block_s * block_d
    queries = tiles.block_q * block_d * (tiles.num_warps if tiles.warp_sliced else 1)
    in_registers = wgmma or (tiles.warp_sliced and q.dtype != torch.float32)
    probs = 0 if in_registers else tiles.block_q * tiles.block_s
    return (kv + queries + probs) * q.element_size() + tiles.block_q * tiles.block_s


def _fit_shared_memory(tiles: Tiles, min_block_q: int, block_d: int, q: Tensor) -> Tiles:
    """Wide heads get shorter KV tiles, a shorter pipeline, and then fewer queries."""
    budget = shared_memory(q.device)
    stage_bytes = 65536 if budget > 160 << 10 else 32768  # of keys and values
    if (block_s := max(stage_bytes // (2 * block_d * q.element_size()), 32)) < tiles.block_s:
        tiles = tiles._replace(block_s=block_s)
        if tiles.warp_sliced:  # a warp's slice has at least 16 slots
            tiles = tiles._replace(num_warps=8 if block_s >= 128 else 4, warp_sliced=block_s >= 64)
    tiles = tiles._replace(block_q=max(tiles.block_q, min_block_q))
    if q.dtype == torch.float32 or _shared_bytes(tiles, block_d, q) > budget:
        tiles = tiles._replace(num_stages=2)
    while tiles.block_q > min_block_q and _shared_bytes(tiles, block_d, q) > budget:
        tiles = tiles._replace(block_q=tiles.block_q // 2)
    return tiles


def _num_splits(programs: int, queries: int, slots: int, d: int) -> int:
    """Enough for one program on each SM, or two if the heads are narrow."""
    if INVARIANT:
        return triton.cdiv(slots, INVARIANT_SPLIT_SLOTS)
    if not _is_split(queries, slots, d):
        return 1
    return max(min(slots // MIN_SPLIT_SLOTS, NUM_SMS * (1 if d > 64 else 2) // programs, 64), 1)


def _forward(
    q: Tensor, keys: Tensor, values: Tensor, span: KVSpan, extra_kv: Tensor | None, training: bool
) -> tuple[Tensor, Tensor | None]:
    """The output and, in training, each query's log-sum-exp."""
    (batch, nodes, heads, head_dim), (_, kv_heads, slots, _) = q.shape, keys.shape
    q, keys, values = unit_stride(q), unit_stride(keys), unit_stride(values)
    end, first, recent, tree_mask = span
    gqa, block_d = heads // kv_heads, next_pow2(head_dim, 16)
    num_recent = 0 if recent is None else recent.shape[2]
    tiles = _choose_tiles(nodes * gqa, batch * kv_heads, nodes * bool(num_recent), slots, head_dim)
    min_block_q = next_pow2(gqa if num_recent else 1, 16)  # a gathered tile holds whole nodes
    tiles = _fit_shared_memory(tiles, min_block_q, block_d, q)
    if recent is not None and tree_mask is not None and nodes <= tiles.block_s:
        end, recent, num_recent = recent[:, :1, -1].expand(-1, nodes), None, 0  # the root's slot
    else:
        tree_mask = None
    block_q = tile_queries = tiles.block_q
    if num_recent:  # only as many nodes as have their recent slots in one KV tile
        tile_queries = gqa * min(block_q // gqa, tiles.block_s // num_recent)
    grid = (batch * kv_heads, triton.cdiv(nodes * gqa, tile_queries))
    splits = 1 if training else _num_splits(math.prod(grid), nodes * gqa, slots, head_dim)
    prefetched = PREFETCH_SLOTS if splits == 1 else SPLIT_PREFETCH_SLOTS

    partials = out = q.new_empty(q.shape)
    lse = None
    if splits > 1:
        partials = q.new_empty(batch * nodes * heads, splits, head_dim, dtype=torch.float32)
    if splits > 1 or training:
        lse = q.new_empty(batch * nodes * heads, splits, dtype=torch.float32)
    launch(
        attention_kernel, (*grid, splits), q, keys, values, end,
        *(None if x is None else x.contiguous() for x in (first, recent, tree_mask, extra_kv)),
        partials, lse,
        *q.stride()[:3], *keys.stride()[:3], *values.stride()[:3], *end.stride(),
        nodes, 0 if extra_kv is None else extra_kv.shape[2], slots,
        math.log2(math.e) / math.sqrt(head_dim),
        NUM_RECENT=num_recent, FIXED_SPLIT_SIZE=INVARIANT_SPLIT_SLOTS if INVARIANT else 0,
        KV_HEADS=kv_heads, GQA=gqa, D=head_dim, TILE_QUERIES=tile_queries,
        BLOCK_Q=block_q, BLOCK_S=tiles.block_s, BLOCK_D=block_d, PRECISION=dot_precision(q),
        WARP_SLICES=tiles.num_warps if tiles.warp_sliced else 0,
        PREFETCH_SLOTS=prefetched if grid[0] <= 64 else 0,
        num_warps=tiles.num_warps, num_stages=tiles.num_stages,
    )  # fmt: skip
    if splits > 1:
        args = (partials, lse, out, splits, head_dim, block_d)
        launch(merge_splits_kernel, (len(partials),), *args, num_warps=1)
    return out, lse


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, keys: Tensor, values: Tensor, extra_kv: Tensor | None, span: KVSpan
    ) -> Tensor:
        out, lse = _forward(q, keys, values, span, extra_kv, training=True)
        first = torch.zeros_like(span.end) if span.first is None else span.first
        ctx.save_for_backward(out, lse, span.end, first, q, keys, values, extra_kv)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        out, lse, end, first, q, keys, values, extra_kv = ctx.saved_tensors
        return *attention_backward(grad, out, lse, (q, keys, values, extra_kv), end, first), None


def tree_attention(
    q: Tensor, keys: Tensor, values: Tensor, span: KVSpan, extra_kv: Tensor | None = None
) -> Tensor:
    if not needs_grad(q, keys, values, extra_kv):
        return _forward(q, keys, values, span, extra_kv, training=False)[0]
    if span.recent is not None:
        raise NotImplementedError("Attention with `KVSpan.recent` has no backward pass.")
    return _Attention.apply(q, keys, values, extra_kv, span)
