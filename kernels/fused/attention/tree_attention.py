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

MIN_SPLIT_SLOTS = 256
MAX_UNSPLIT_SLOTS = 1024  # up to here, one pass is faster than a second launch to merge splits
TARGET_PROGRAMS = 256
PREFETCH_SLOTS = 512


class Tiles(NamedTuple):
    block_q: int
    block_s: int
    num_warps: int
    warp_sliced: bool
    num_stages: int = 3


def _choose_tiles(queries: int, batch_heads: int, tree: bool, max_block_s: int) -> Tiles:
    """A small problem wants many programs and few iterations; a large one, to read the KV once.

    `queries` counts those of one KV head, and `batch_heads` is B * KV heads.
    """
    programs = batch_heads * triton.cdiv(queries, 16)
    small = INVARIANT or programs <= (NUM_SMS if tree else TARGET_PROGRAMS)
    block_s = min(128, max_block_s)
    if small or (queries <= 32 and batch_heads <= 1024):
        block_q = 16 if small else next_pow2(queries, 16)
        num_warps = 8 if tree and block_q == 16 and block_s == 128 else 4
        return Tiles(block_q, block_s, num_warps, warp_sliced=block_s >= 64)
    block_q = min(next_pow2(queries, 16), 64)
    return Tiles(block_q, block_s if tree else min(block_s, 64), 4, warp_sliced=False)


def _shared_bytes(tiles: Tiles, block_d: int, q: Tensor) -> int:
    """What Triton allocates: the pipeline's KV tiles, the query tile and the probabilities."""
    wgmma = has_wgmma(q.device) and tiles.block_q >= 64 and q.dtype != torch.float32
    kv = (tiles.num_stages if wgmma else tiles.num_stages - 1) * 2 * tiles.block_s * block_d
    queries = tiles.block_q * block_d * (tiles.num_warps if tiles.warp_sliced else 1)
    in_registers = wgmma or (tiles.warp_sliced and q.dtype != torch.float32)
    probs = 0 if in_registers else tiles.block_q * tiles.block_s
    return (kv + queries + probs) * q.element_size()


def _fit_shared_memory(tiles: Tiles, min_block_q: int, block_d: int, q: Tensor) -> Tiles:
    """Wide heads get a shorter pipeline, then fewer queries. The reduction order is unchanged."""
    budget = shared_memory(q.device)
    if q.dtype == torch.float32 or _shared_bytes(tiles, block_d, q) > budget:
        tiles = tiles._replace(num_stages=2)
    while tiles.block_q > min_block_q and _shared_bytes(tiles, block_d, q) > budget:
        tiles = tiles._replace(block_q=tiles.block_q // 2)
    return tiles


def _num_splits(programs: int, slots: int) -> int:
    if slots <= MAX_UNSPLIT_SLOTS:
        return 1
    if INVARIANT:
        return triton.cdiv(slots, MAX_UNSPLIT_SLOTS)
    return max(min(slots // MIN_SPLIT_SLOTS, TARGET_PROGRAMS // programs), 1)


def _forward(
    q: Tensor, keys: Tensor, values: Tensor, span: KVSpan, extra_kv: Tensor | None, training: bool
) -> tuple[Tensor, Tensor | None]:
    """The output and, in training, each query's log-sum-exp."""
    (batch, nodes, heads, head_dim), (_, kv_heads, slots, _) = q.shape, keys.shape
    q, keys, values = unit_stride(q), unit_stride(keys), unit_stride(values)
    end, first, recent, tree_mask = span
    gqa, block_d = heads // kv_heads, next_pow2(head_dim, 16)
    num_recent = 0 if recent is None else recent.shape[2]
    stage_bytes = 65536 if shared_memory(q.device) > 160 << 10 else 32768  # of keys and values
    max_block_s = max(stage_bytes // (2 * block_d * q.element_size()), 32)
    if num_recent == 8 and batch * kv_heads >= 32 and slots <= MAX_UNSPLIT_SLOTS and block_d <= 64:
        max_block_s = 64  # leaves shared memory for PDL to start the next kernels
    tiles = _choose_tiles(nodes * gqa, batch * kv_heads, num_recent > 0, max_block_s)
    if recent is not None and tree_mask is not None and nodes <= tiles.block_s:
        end, recent, num_recent = recent[:, :1, -1].expand(-1, nodes), None, 0  # the root's slot
    else:
        tree_mask = None
    min_block_q = next_pow2(gqa if num_recent else 1, 16)  # a gathered tile holds whole nodes
    tiles = tiles._replace(block_q=max(tiles.block_q, min_block_q))
    tiles = _fit_shared_memory(tiles, min_block_q, block_d, q)
    block_q = tile_queries = tiles.block_q
    if num_recent:  # only as many nodes as have their recent slots in one KV tile
        tile_queries = gqa * min(block_q // gqa, tiles.block_s // num_recent)
    grid = (batch * kv_heads, triton.cdiv(nodes * gqa, tile_queries))
    splits = 1 if training else _num_splits(math.prod(grid), slots)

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
        NUM_RECENT=num_recent, FIXED_SPLIT_SIZE=MAX_UNSPLIT_SLOTS if INVARIANT else 0,
        KV_HEADS=kv_heads, GQA=gqa, D=head_dim, TILE_QUERIES=tile_queries,
        BLOCK_Q=block_q, BLOCK_S=tiles.block_s, BLOCK_D=block_d, PRECISION=dot_precision(q),
        WARP_SLICES=tiles.num_warps if tiles.warp_sliced else 0,
        PREFETCH_SLOTS=PREFETCH_SLOTS if splits == 1 and grid[0] <= 64 else 0,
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
