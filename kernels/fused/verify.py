"""Verification: accepting a path, committing its KV entries, and appending its tokens."""

import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, next_pow2, require_in_place
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.structs import Sequences, Tree


@triton.jit
def _accept_path_kernel(
    tokens: tl.tensor, parents: tl.tensor, depths: tl.tensor, valid: tl.tensor,
    tree_mask: tl.tensor, sampled: tl.tensor, path: tl.tensor, path_tokens: tl.tensor,
    path_depth: tl.tensor, NODES: tl.constexpr, PATH: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_PATH: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    seq = tl.program_id(0).to(tl.int64)
    base, node = seq * NODES, tl.arange(0, BLOCK)
    mask = node < NODES
    depth = tl.load(depths + base + node, mask, 0).to(tl.int32)
    target = tl.load(sampled + base + tl.load(parents + base + node, mask, 0))
    match = tl.load(valid + base + node, mask, 0) & (tl.load(tokens + base + node, mask) == target)
    rejected = mask & (depth > 0) & (match == 0)

    # Find the deepest node whose path has no rejection. The key breaks ties by the lowest index.
    best = BLOCK - 1
    for start in range(0, NODES, CHUNK):
        tip = start + tl.arange(0, CHUNK)
        in_bounds = (tip[:, None] < NODES) & mask[None, :]
        paths = tl.load(tree_mask + (base + tip[:, None]) * NODES + node[None, :], in_bounds, 0)
        accepted = (tl.max((paths & rejected[None, :]).to(tl.int32), 1) == 0) & (tip < NODES)
        key = tl.load(depths + base + tip, tip < NODES, 0).to(tl.int32) * BLOCK + BLOCK - 1 - tip
        best = tl.maximum(best, tl.max(tl.where(accepted, key, 0)))
    num_accepted, last = best // BLOCK, BLOCK - 1 - best % BLOCK

    on_path = tl.load(tree_mask + (base + last) * NODES + node, mask, 0)
    offs = tl.arange(0, BLOCK_PATH)
    at_depth = on_path[None, :] & (depth[None, :] == tl.minimum(offs, num_accepted)[:, None])
    nodes = tl.max(tl.where(at_depth, node[None, :], 0), 1)
    tl.store(path + seq * PATH + offs, nodes, offs < PATH)
    tl.store(path_tokens + seq * PATH + offs, tl.load(sampled + base + nodes), offs < PATH)
    tl.store(path_depth + seq, num_accepted)


def accept_path(tree: Tree, sampled: Tensor, max_depth: int) -> tuple[Tensor, Tensor, Tensor]:
    batch, nodes = sampled.shape
    path, tokens = (sampled.new_empty(batch, max_depth + 1) for _ in range(2))
    depth, block = sampled.new_empty(batch), next_pow2(nodes)
    launch(
        _accept_path_kernel, (batch,),
        *(field.contiguous() for field in tree[:5]), sampled.contiguous(), path, tokens, depth,
        nodes, max_depth + 1, block, next_pow2(max_depth + 1), min(block, max(4096 // block, 1)),
    )  # fmt: skip
    return path, tokens, depth


@triton.jit
def _commit_kv_kernel(
    cache: tl.tensor, lengths: tl.tensor, path: tl.tensor, stride_layer: Int, stride_kv: Int,
    stride_b: Int, stride_h: Int, stride_s: Int, stride_d: Int,
    PATH: tl.constexpr, D: tl.constexpr, BLOCK_PATH: tl.constexpr, BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    seq, layer_kv = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    cache += layer_kv // 2 * stride_layer + layer_kv % 2 * stride_kv + seq * stride_b
    cache += tl.program_id(2).to(tl.int64) * stride_h + tl.load(lengths + seq) * stride_s
    depths, dims = tl.arange(0, BLOCK_PATH)[:, None], tl.arange(0, BLOCK_D)[None, :]
    nodes = tl.load(path + seq * PATH + depths, depths < PATH, 0)
    mask = (depths < PATH) & (nodes != depths) & (dims < D)
    entries = tl.load(cache + nodes * stride_s + dims * stride_d, mask)
    tl.debug_barrier()  # one node's new slot may be another's old one
    tl.store(cache + depths * stride_s + dims * stride_d, entries, mask)


def commit_kv(cache: Tensor, lengths: Tensor, path: Tensor) -> None:
    (layers, _, batch, heads, _, head_dim), length = cache.shape, path.shape[1]
    launch(
        _commit_kv_kernel, (batch, 2 * layers, heads),
        cache, lengths.contiguous(), path.contiguous(), *cache.stride(),
        length, head_dim, next_pow2(length), next_pow2(head_dim),
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots"])
def _append_tokens_kernel(
    text: tl.tensor, lengths: tl.tensor, limits: tl.tensor, done: tl.tensor, ends_step: tl.tensor,
    tokens: tl.tensor, depths: tl.tensor, stops: tl.tensor, slots: Int,
    PATH: tl.constexpr, STOPS: tl.constexpr, BLOCK_PATH: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    seq, offs = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_PATH)
    length, limit, finished = tl.load(lengths + seq), tl.load(limits + seq), tl.load(done + seq)
    new = tl.load(tokens + seq * PATH + offs, offs < PATH, -1)
    stop_ids = tl.load(stops + seq * STOPS + tl.arange(0, STOPS))
    first_stop = tl.min(tl.where(new[:, None] == stop_ids[None, :], offs[:, None], PATH))
    count = tl.minimum(tl.minimum(tl.load(depths + seq), first_stop) + 1, limit - length - 1)
    count = tl.where(finished, 0, tl.maximum(count, 0))
    new_slots = seq * slots + length + 1 + offs
    tl.store(text + new_slots, new, offs < count)
    tl.store(ends_step + new_slots, offs == count - 1, offs < count)
    tl.store(lengths + seq, length + count)
    tl.store(done + seq, finished | (first_stop < count) | (length + count + 1 >= limit))


def append_tokens(text: Sequences, tokens: Tensor, depth: Tensor, stops: Tensor) -> None:
    require_in_place("append_tokens", "text", text)
    batch, length = tokens.shape
    # One warp, so that every thread has read the length before one of them writes it.
    launch(
        _append_tokens_kernel, (batch,),
        *text, tokens.contiguous(), depth.contiguous(), stops.contiguous(), text.tokens.shape[1],
        length, stops.shape[1], next_pow2(length), num_warps=1,
    )  # fmt: skip
