"""The gated delta rule, over chunks of a text and over trees. The twin has the equations.

A program holds some columns of one head's state, and takes the tokens one tile after another. A
text's tiles advance the state. A tree's leave it, and read the updates of the earlier tiles.
The states, `qkv`, `updates` and `log_decays` are contiguous.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, Struct, as_rows, dot_precision, next_pow2
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync, prefetch_l2
from drafthead.kernels.twins import delta_rule

L2_EPS = tl.constexpr(delta_rule.L2_EPS)
# No product here may have 64 rows, or it becomes a WGMMA on Hopper. Where several of those read
# the same address in shared memory, ptxas 12.8 (Triton 3.6) computes a descriptor from an unrelated
# register, which gives wrong values or an illegal access. So tiles and columns stay at 32 or fewer.
MAX_TILE = {torch.bfloat16: 32, torch.float16: 32, torch.float32: 16}  # tokens
BLOCK_V = 32
NUM_WARPS = 4


class Config(NamedTuple):
    """The sizes of a state [heads, k, v] and of `qkv` [channels], and how they are tiled."""

    heads: int
    k: int
    v: int
    key_heads: int
    channels: int
    block_k: int
    block_v: int
    precision: str


def _config(qkv: Tensor, state: Tensor) -> Config:
    (heads, k, v), channels = state.shape[-3:], qkv.shape[-1]
    key_heads = (channels - heads * v) // (2 * k)
    blocks = next_pow2(k, 16), min(next_pow2(v, 16), BLOCK_V)
    return Config(heads, k, v, key_heads, channels, *blocks, dot_precision(qkv))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, qkv: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """In bf16 for a model in bf16. fp16 would lack the range of a state."""
    dtype: tl.constexpr = tl.bfloat16 if qkv.dtype.element_ty == tl.bfloat16 else tl.float32
    return tl.dot(a.to(dtype), b.to(dtype), input_precision=CFG.precision)


@triton.jit
def _outer_sum(k: tl.tensor, u: tl.tensor, qkv: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """k.T @ u, transposed twice so that the product has few rows: see MAX_TILE."""
    return _dot(u.T, k, qkv, CFG).T


@triton.jit
def _load_key_head(
    qkv: tl.tensor, rows: tl.tensor, mask: tl.tensor, IS_KEY: tl.constexpr, CFG: tl.constexpr
) -> tl.tensor:
    """The queries or the keys [rows, K] of this program's head."""
    head = tl.program_id(1) // (CFG.heads // CFG.key_heads) + IS_KEY * CFG.key_heads
    dims = tl.arange(0, CFG.block_k)[None, :]
    offs = rows[:, None] * CFG.channels + head * CFG.k + dims
    return tl.load(qkv + offs, mask[:, None] & (dims < CFG.k), 0.0)


@triton.jit
def _state_tile(state: tl.tensor, CFG: tl.constexpr) -> Struct:
    """This program's columns, and the pointers to its tile [K, columns] with their mask."""
    dims = tl.arange(0, CFG.block_k)[:, None]
    cols = tl.program_id(2) * CFG.block_v + tl.arange(0, CFG.block_v)[None, :]
    state += (tl.program_id(0).to(tl.int64) * CFG.heads + tl.program_id(1)) * CFG.k * CFG.v
    return cols, state + dims * CFG.v + cols, (dims < CFG.k) & (cols < CFG.v)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))  # 1 + small would lose it where it is tiny
    log1p = tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    return tl.maximum(x, 0.0) + log1p


@triton.jit
def _invert(system: tl.tensor, LEVELS: tl.constexpr, CFG: tl.constexpr) -> tl.tensor:
    """The inverse of I plus the strictly lower triangle, by doubling its diagonal blocks."""
    i, j = tl.arange(0, system.shape[0])[:, None], tl.arange(0, system.shape[0])[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i > j) & ((i ^ j) == 1), -system, 0.0))
    for level in tl.static_range(1, LEVELS):
        corners = tl.where((i > j) & ((i ^ j) >> level == 1), -system, 0.0)
        corners = tl.dot(corners, inverse, input_precision=CFG.precision)
        inverse += tl.dot(inverse, corners, input_precision=CFG.precision)
    return inverse


@triton.jit(do_not_specialize=["nodes"])
def _delta_rule_kernel(
    qkv: tl.tensor, gates: tl.tensor, decay: tl.tensor, state: tl.tensor, out: tl.tensor,
    positions: tl.tensor, counts: tl.tensor, tree_mask: tl.tensor, updates: tl.tensor,
    log_decays: tl.tensor, nodes: Int, gates_stride: Int, TILE: tl.constexpr, LEVELS: tl.constexpr,
    ONE_TILE: tl.constexpr, CFG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (B, heads, blocks of columns). `tree_mask` is None for a text."""
    seq, head, order = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, TILE)
    lines = state + (seq * CFG.heads + head) * CFG.k * CFG.v + tl.program_id(2) * CFG.block_v
    lines += tl.minimum(tl.arange(0, CFG.block_k), CFG.k - 1) * CFG.v
    cols, state, in_state = _state_tile(state, CFG)
    rate, bias = tl.load(decay + head), tl.load(decay + CFG.heads + head)
    prefetch_l2(lines, PDL)  # since the last step, the weights have evicted the state
    pdl_sync(PDL)
    s = tl.load(state, in_state, 0.0)
    count = nodes if counts is None else tl.load(counts + seq).to(tl.int32)
    if tree_mask is not None:
        tree_mask += seq * nodes * nodes
        updates += (seq * CFG.heads + head) * nodes * CFG.v
        log_decays += (seq * CFG.heads + head) * nodes

    for start in range(0, 1 if ONE_TILE else nodes, TILE):
        token, rows = seq * nodes + start, start + order
        exists, counted, tile = rows < nodes, rows < count, qkv + token * CFG.channels
        k = _load_key_head(tile, order, exists, True, CFG)
        own_gates = gates + token * gates_stride + head + order * gates_stride
        b = tl.load(own_gates, exists, 0.0).to(tl.float32)
        a = tl.load(own_gates + CFG.heads, exists, 0.0).to(tl.float32)
        beta = tl.where(counted, tl.sigmoid(b), 0.0)[:, None]
        g = tl.where(counted, -rate * _softplus(a + bias), 0.0)

        # Which tokens of the tile each one sees, its G, and the share of the state that it sees
        if tree_mask is None:
            first = order - tl.load(positions + token + order, exists, TILE).to(tl.int32)
            last_first = tl.max(first)
            s = tl.where(tl.max(tl.where(order == 0, first, -1)) == 0, 0.0, s)  # clears a NaN
            mask = (order[None, :] <= order[:, None]) & (order[None, :] >= first[:, None])
            sums = tl.cumsum(g, 0)
            kept = tl.where(first < 0, tl.exp(sums), 0.0)[:, None]
        else:
            mask_rows = tree_mask + rows[:, None] * nodes
            mask = tl.load(mask_rows + rows[None, :], exists[:, None] & exists[None, :], 0) != 0
            sums = tl.sum(tl.where(mask, g[None, :], 0.0), 1)
            if not ONE_TILE:  # G falls along a path, so the least is the nearest ancestor's
                nearest = tl.zeros([TILE], tl.float32)
                for before in range(0, start, TILE):
                    seen = tl.load(mask_rows + before + order[None, :], exists[:, None], 0) != 0
                    theirs = tl.load(log_decays + before + order)[None, :]
                    nearest = tl.minimum(nearest, tl.min(tl.where(seen, theirs, 0.0), 1))
                sums += nearest
            kept = tl.exp(sums)[:, None]

        decays = tl.where(mask, tl.exp(sums[:, None] - sums[None, :]), 0.0)
        gram = _dot(k, k.T, qkv, CFG)
        k_squares = tl.sum(tl.where(order[:, None] == order[None, :], gram, 0.0), 1, keep_dims=True)
        k_scale = tl.rsqrt(k_squares + L2_EPS)
        inverse = _invert(beta * k_scale * k_scale * decays * gram, LEVELS, CFG)

        q, in_tile = (
            _load_key_head(tile, order, exists, False, CFG),
            exists[:, None] & (cols < CFG.v),
        )
        tile += 2 * CFG.key_heads * CFG.k + head * CFG.v
        v = tl.load(tile + order[:, None] * CFG.channels + cols, in_tile, 0.0).to(tl.float32)
        q_squares = tl.sum(q.to(tl.float32) * q.to(tl.float32), 1, keep_dims=True)
        predicted, o = kept * _dot(k, s, qkv, CFG), kept * _dot(q, s, qkv, CFG)
        if tree_mask is not None and not ONE_TILE:
            for before in range(0, start, TILE):
                earlier, root = before + order, qkv + seq * nodes * CFG.channels
                seen = tl.load(mask_rows + earlier[None, :], exists[:, None], 0) != 0
                theirs = tl.load(log_decays + earlier)[None, :]
                their_decays = tl.where(seen, tl.exp(sums[:, None] - theirs), 0.0)
                their_k = _load_key_head(root, earlier, earlier < nodes, True, CFG).T
                their_u = tl.load(updates + earlier[:, None] * CFG.v + cols, cols < CFG.v, 0.0)
                predicted += _dot(their_decays * _dot(k, their_k, qkv, CFG), their_u, qkv, CFG)
                o += _dot(their_decays * _dot(q, their_k, qkv, CFG), their_u, qkv, CFG)

        u = beta * k_scale * (v - k_scale * predicted)
        if LEVELS:
            u = tl.dot(inverse, u, input_precision=CFG.precision)
        o += _dot(decays * _dot(q, k.T, qkv, CFG), u, qkv, CFG)
        o *= tl.rsqrt(q_squares + L2_EPS) * CFG.k**-0.5
        own_out = out + (token * CFG.heads + head) * CFG.v
        tl.store(own_out + order[:, None] * CFG.heads * CFG.v + cols, o, in_tile)

        if tree_mask is None:
            last = tl.min(sums)
            weights = tl.where(order >= last_first, tl.exp(last - sums), 0.0)[:, None]
            s *= tl.where(last_first < 0, tl.exp(last), 0.0)
            s += _outer_sum(k, weights * u, qkv, CFG)
        else:
            tl.store(updates + rows[:, None] * CFG.v + cols, u, in_tile)
            tl.store(log_decays + rows, sums, exists)  # each block of columns writes the same
            tl.debug_barrier()
    if tree_mask is None:
        tl.store(state, s, in_state)


def _delta_rule(
    qkv: Tensor, gates: Tensor, decay: Tensor, state: Tensor, nodes: int, *rest: Tensor | None
) -> Tensor:
    """The kernel is compiled for up to `nodes` tokens, and all above one tile share it."""
    config, gate_rows = _config(qkv, state), as_rows(gates)
    out = qkv.new_empty(*qkv.shape[:2], config.heads, config.v)
    used = min(next_pow2(nodes), MAX_TILE[qkv.dtype])
    launch(
        _delta_rule_kernel, (len(qkv), config.heads, triton.cdiv(config.v, config.block_v)),
        qkv, gate_rows, decay, state, out, *rest, qkv.shape[1], gate_rows.stride(0),
        max(used, 16), used.bit_length() - 1, nodes <= used, config,
        num_warps=NUM_WARPS, num_stages=1,
    )  # fmt: skip
    return out


def chunk_delta_rule(
    qkv: Tensor, gates: Tensor, decay: Tensor, state: Tensor, positions: Tensor, counts: Tensor
) -> Tensor:
    text = positions.contiguous(), counts.contiguous()
    return _delta_rule(qkv, gates, decay, state, 1 << 30, *text, None, None, None)


def tree_delta_rule(
    qkv: Tensor,
    gates: Tensor,
    decay: Tensor,
    state: Tensor,
    tree_mask: Tensor,
    updates: Tensor,
    log_decays: Tensor,
) -> Tensor:
    tree = tree_mask.contiguous(), updates, log_decays
    return _delta_rule(qkv, gates, decay, state, qkv.shape[1], None, None, *tree)


@triton.jit(do_not_specialize=["batch", "nodes", "path_length"])
def _commit_delta_rule_kernel(
    state: tl.tensor, qkv: tl.tensor, updates: tl.tensor, log_decays: tl.tensor, path: tl.tensor,
    counts: tl.tensor, batch: Int, nodes: Int, path_length: Int, BLOCK_PATH: tl.constexpr,
    CFG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The grid is (layers * B, heads, blocks of columns)."""
    layer_seq, seq = tl.program_id(0).to(tl.int64), tl.program_id(0) % batch
    cols, state, in_state = _state_tile(state, CFG)
    pdl_sync(PDL)
    s, steps = tl.load(state, in_state), tl.arange(0, BLOCK_PATH)
    counted = steps < tl.load(counts + seq)
    rows = tl.load(path + seq * path_length + steps, steps < path_length, 0)
    k = _load_key_head(qkv, layer_seq * nodes + rows, counted, True, CFG)
    rows += (layer_seq * CFG.heads + tl.program_id(1)) * nodes
    sums = tl.load(log_decays + rows, counted, 0.0)
    u = tl.load(updates + rows[:, None] * CFG.v + cols, counted[:, None] & (cols < CFG.v), 0.0)
    last = tl.min(sums)
    s = s * tl.exp(last) + _outer_sum(k, tl.exp(last - sums)[:, None] * u, qkv, CFG)
    tl.store(state, s, in_state)


def commit_delta_rule(
    state: Tensor, qkv: Tensor, updates: Tensor, log_decays: Tensor, path: Tensor, counts: Tensor
) -> None:
    config, (layers, batch, nodes, _) = _config(qkv, state), qkv.shape
    launch(
        _commit_delta_rule_kernel,
        (layers * batch, config.heads, triton.cdiv(config.v, config.block_v)),
        state, qkv, updates, log_decays, path.contiguous(), counts.contiguous(), batch, nodes,
        path.shape[1], next_pow2(path.shape[1], 16), config,
    )  # fmt: skip
