"""The acceptance walk, the cache compaction and the text's bookkeeping, one launch each."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, next_pow2
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Text, Tree


@triton.jit
def _accept_path(
    tokens: tl.tensor, parents: tl.tensor, depths: tl.tensor, valid: tl.tensor, mask: tl.tensor,
    chosen: tl.tensor, path: tl.tensor, path_tokens: tl.tensor, path_depth: tl.tensor,
    NODES: tl.constexpr, PATH: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_PATH: tl.constexpr, SLAB: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    row = tl.program_id(0).to(tl.int64)
    at, node = row * NODES, tl.arange(0, BLOCK)
    real = node < NODES
    depth = tl.load(depths + at + node, real, 0).to(tl.int32)
    wanted = tl.load(chosen + at + tl.load(parents + at + node, real, 0))
    follows = tl.load(valid + at + node, real, 0) & (tl.load(tokens + at + node, real) == wanted)
    strays = real & (depth > 0) & (follows == 0)

    # The deepest node with no stray ancestor, and the first of those, as one number to maximise.
    best = BLOCK - 1
    for start in range(0, NODES, SLAB):
        ends = start + tl.arange(0, SLAB)
        inside = (ends[:, None] < NODES) & real[None, :]
        above = tl.load(mask + (at + ends[:, None]) * NODES + node[None, :], inside, 0)
        reached = (tl.max((above & strays[None, :]).to(tl.int32), 1) == 0) & (ends < NODES)
        key = tl.load(depths + at + ends, ends < NODES, 0).to(tl.int32) * BLOCK + BLOCK - 1 - ends
        best = tl.maximum(best, tl.max(tl.where(reached, key, 0)))
    accepted, last = best // BLOCK, BLOCK - 1 - best % BLOCK

    on_path = tl.load(mask + (at + last) * NODES + node, real, 0)
    places = tl.arange(0, BLOCK_PATH)
    here = on_path[None, :] & (depth[None, :] == tl.minimum(places, accepted)[:, None])
    nodes = tl.max(tl.where(here, node[None, :], 0), 1)
    tl.store(path + row * PATH + places, nodes, places < PATH)
    tl.store(path_tokens + row * PATH + places, tl.load(chosen + at + nodes), places < PATH)
    tl.store(path_depth + row, accepted)


def accept_path(tree: Tree, chosen: Tensor, max_depth: int) -> tuple[Tensor, Tensor, Tensor]:
    batch, nodes = chosen.shape
    path, tokens = (chosen.new_empty(batch, max_depth + 1) for _ in range(2))
    depth, block = chosen.new_empty(batch), next_pow2(nodes)
    launch(
        _accept_path, (batch,),
        *(field.contiguous() for field in tree[:5]), chosen.contiguous(), path, tokens, depth,
        nodes, max_depth + 1, block, next_pow2(max_depth + 1), min(block, max(4096 // block, 1)),
    )  # fmt: skip
    return path, tokens, depth


@triton.jit
def _commit_kv(
    cache: tl.tensor, lengths: tl.tensor, path: tl.tensor, layer_stride: Int, kind_stride: Int,
    row_stride: Int, head_stride: Int, slot_stride: Int, dim_stride: Int,
    PATH: tl.constexpr, SIZE: tl.constexpr, BLOCK_PATH: tl.constexpr, BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    row, plane = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    cache += plane // 2 * layer_stride + plane % 2 * kind_stride + row * row_stride
    cache += tl.program_id(2).to(tl.int64) * head_stride + tl.load(lengths + row) * slot_stride
    places, dims = tl.arange(0, BLOCK_PATH)[:, None], tl.arange(0, BLOCK_D)[None, :]
    nodes = tl.load(path + row * PATH + places, places < PATH, 0)
    moves = (places < PATH) & (nodes != places) & (dims < SIZE)
    kept = tl.load(cache + nodes * slot_stride + dims * dim_stride, moves)
    tl.debug_barrier()  # one node's new slot may be another's old one
    tl.store(cache + places * slot_stride + dims * dim_stride, kept, moves)


def commit_kv(cache: Tensor, lengths: Tensor, path: Tensor) -> None:
    (layers, _, batch, heads, _, size), length = cache.shape, path.shape[1]
    launch(
        _commit_kv, (batch, 2 * layers, heads),
        cache, lengths.contiguous(), path.contiguous(), *cache.stride(),
        length, size, next_pow2(length), next_pow2(size),
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots"])
def _append_tokens(
    text: tl.tensor, lengths: tl.tensor, limits: tl.tensor, done: tl.tensor, ends_step: tl.tensor,
    tokens: tl.tensor, depths: tl.tensor, stops: tl.tensor, slots: Int,
    PATH: tl.constexpr, STOPS: tl.constexpr, BLOCK_PATH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    row, places = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_PATH)
    length, limit, finished = tl.load(lengths + row), tl.load(limits + row), tl.load(done + row)
    new = tl.load(tokens + row * PATH + places, places < PATH, -1)
    stop_ids = tl.load(stops + row * STOPS + tl.arange(0, STOPS))
    first_stop = tl.min(tl.where(new[:, None] == stop_ids[None, :], places[:, None], PATH))
    count = tl.minimum(tl.minimum(tl.load(depths + row), first_stop) + 1, limit - length - 1)
    count = tl.where(finished, 0, tl.maximum(count, 0))
    at = row * slots + length + 1 + places
    tl.store(text + at, new, places < count)
    tl.store(ends_step + at, places == count - 1, places < count)
    tl.store(lengths + row, length + count)
    tl.store(done + row, finished | (first_stop < count) | (length + count + 1 >= limit))


def append_tokens(text: Text, tokens: Tensor, depth: Tensor, stops: Tensor) -> None:
    if not all(field.is_contiguous() for field in text):
        raise ValueError("append writes to the text, which must be contiguous")
    batch, length = tokens.shape
    # One warp, so that every thread has read the row's length before one of them writes it.
    launch(
        _append_tokens, (batch,),
        *text, tokens.contiguous(), depth.contiguous(), stops.contiguous(), text.tokens.shape[1],
        length, stops.shape[1], next_pow2(length), num_warps=1,
    )  # fmt: skip
