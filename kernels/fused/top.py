"""Projection, noise, log-softmax and top-k in two launches.

The product's epilogue keeps the best score and the log-sum-exp of each group of columns. The k best
of a row lie in its k best groups, so the second launch reads only those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Bundle, Int, padded
from drafthead.kernels.fused.launch import follow, launch
from drafthead.kernels.fused.product import begin, place, prepare, product
from drafthead.kernels.quantized import Weight
from drafthead.kernels.structs import Noise
from drafthead.kernels.twins import top as twin

GOLDEN, MIX_1, MIX_2 = (tl.constexpr(c % 2**64) for c in (twin.GOLDEN, twin.MIX_1, twin.MIX_2))
LOWEST = tl.constexpr(-1e30)  # stands for -inf and NaN, which leaves -inf for what is not there
NAMES = tl.constexpr(2**31 - 1)
GROUP = 32
PICK = (0, 4)


@triton.jit
def _draw(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    x = state + (counter.to(tl.uint64) + 1) * GOLDEN
    x = (x ^ (x >> 30)) * MIX_1
    x = (x ^ (x >> 27)) * MIX_2
    return x ^ (x >> 31)


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    stream = _draw(_draw(seed.to(tl.uint64), tl.zeros_like(seed)), position)
    bits = ((_draw(stream, token_ids) >> 1) | 1).to(tl.int64)
    u = tl.minimum(bits.to(tl.float32) * 2.0**-63, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))  # -log1p(-u) for a small u
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _scores(
    logits: tl.tensor,
    row: tl.tensor,
    col: tl.tensor,
    nodes: Int,
    scoring: Bundle,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    x = logits.to(tl.float32)
    if scoring[0] is not None:
        ids = col if scoring[2] is None else tl.load(scoring[2] + col, col < VOCAB, 0)
        seed, position = tl.load(scoring[0] + row // nodes), tl.load(scoring[1] + row)
        x = x / scoring[3] + _gumbel(seed, position, ids)
    x *= scoring[4]
    return tl.where(col < VOCAB, tl.where(x > LOWEST, x, LOWEST), -float("inf"))


@triton.jit(do_not_specialize=["rows", "nodes"])
def _best_of_groups(
    o: Bundle, scoring: Bundle, logits: tl.tensor, best: tl.tensor, log_sums: tl.tensor, rows: Int,
    nodes: Int, GROUP: tl.constexpr, L: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0)
    row, col = place(tile, L)
    x = product(o, begin(o, tile, L, CHAINED), tile, rows, L)
    if logits is not None:
        x = x.to(logits.dtype.element_ty)
        tl.store(logits + row * L.width + col[None, :], x, (row < rows) & (col < L.width)[None, :])
    x = _scores(x, tl.minimum(row, rows - 1), col[None, :], nodes, scoring, L.width)
    x = x.reshape(L.rows, L.cols // GROUP, GROUP)
    top = tl.maximum(tl.max(x, 2), LOWEST)
    total = tl.maximum(tl.sum(tl.exp(x - top[:, :, None]), 2), 1.0)
    groups: tl.constexpr = (L.width + GROUP - 1) // GROUP
    across: tl.constexpr = (L.width + L.cols - 1) // L.cols
    group = (tile % across * (L.cols // GROUP) + tl.arange(0, L.cols // GROUP))[None, :]
    inside = (row < rows) & (group < groups)
    tl.store(best + row * groups + group, top, inside)
    tl.store(log_sums + row * groups + group, top + tl.log(total), inside)


@triton.jit
def _flip(bits: tl.tensor) -> tl.tensor:
    """Between a float's bits and an integer of the same order."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _narrow(keys: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Deal distinct keys into piles, and keep the K piles with the greatest keys, in that order."""
    piles: tl.constexpr = min(keys.shape[0], max(4 * K, 64))
    each: tl.constexpr = keys.shape[0] // piles
    keys = keys.reshape(piles, each)
    tops = tl.max(keys, 1)
    ranks = tl.sum((tops[:, None] > tops[None, :]).to(tl.int32), 0)
    here = ranks[None, :] == tl.arange(0, K)[:, None]
    kept = tl.sum(tl.where(here, tl.arange(0, piles)[None, :], 0), 1)
    return tl.gather(keys, kept[:, None].broadcast_to(K, each), 0).reshape(K * each)


@triton.jit
def _take_best(
    x: tl.tensor, names: tl.tensor, K: tl.constexpr, HOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The K largest of x and their names, the lowest name winning a tie."""
    keys = (_flip((x + 0.0).to(tl.int32, bitcast=True)).to(tl.int64) << 32) + (names ^ NAMES)
    if K == 1:
        keys = tl.max(keys, 0, keep_dims=True)
    elif HOW == 1:
        keys = tl.topk(keys, K)
    else:
        keys = _narrow(keys, K)
        for _ in tl.static_range(8):
            if keys.shape[0] > K:
                keys = _narrow(keys, K)
    return _flip((keys >> 32).to(tl.int32)).to(tl.float32, bitcast=True), keys.to(tl.int32) ^ NAMES


@triton.jit(do_not_specialize=["nodes"])
def _best_of_rows(
    logits: tl.tensor, scoring: Bundle, best: tl.tensor, log_sums: tl.tensor, log_probs: tl.tensor,
    tokens: tl.tensor, stride: Int, nodes: Int, VOCAB: tl.constexpr, K: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, HOW: tl.constexpr, CHAINED: tl.constexpr,
) -> None:  # fmt: skip
    follow(CHAINED)
    groups: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    row, group, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    logs = tl.load(log_sums + row * groups + group, group < groups, -float("inf"))
    tops = tl.load(best + row * groups + group, group < groups, -float("inf"))
    _, chosen = _take_best(tops, group, BLOCK_K, HOW)
    col = (chosen[:, None] * GROUP + tl.arange(0, GROUP)[None, :]).reshape(BLOCK_K * GROUP)
    x = tl.load(logits + row * stride + col, col < VOCAB, 0.0)
    top = tl.max(logs)
    normalizer = top + tl.log(tl.sum(tl.exp(logs - top)))
    values, ids = _take_best(_scores(x, row, col, nodes, scoring, VOCAB), col, BLOCK_K, HOW)
    if scoring[2] is not None:
        ids = tl.load(scoring[2] + ids, ranks < K)
    tl.store(log_probs + row * K + ranks, tl.minimum(values - normalizer, 0.0), ranks < K)
    tl.store(tokens + row * K + ranks, ids, ranks < K)


def top_tokens(
    x: Tensor,
    k: int,
    noise: Noise | None = None,
    token_ids: Tensor | None = None,
    sharpness: float = 1.0,
    weight: Weight | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    batch, nodes, _ = x.shape
    operands, rows, layout = prepare(x, weight, bias, least_cols=GROUP)
    vocab, finished = layout.width, layout.path == "parts" and layout.splits == 1 and bias is None
    logits = operands.x[0] if finished else x.new_empty(rows, vocab)
    groups = triton.cdiv(vocab, GROUP)
    best, log_sums = x.new_empty(2, rows, groups, dtype=torch.float32)
    log_probs = best.new_empty(batch, nodes, k)
    tokens = torch.empty_like(log_probs, dtype=torch.int64)
    seeds, positions, temperature = None, None, 1.0
    if noise is not None:
        seeds, positions = noise.seeds.contiguous(), noise.positions.contiguous()
        temperature = float(noise.temperature)
    token_ids = None if token_ids is None else token_ids.contiguous()
    scoring = (seeds, positions, token_ids, temperature, float(sharpness))
    launch(
        _best_of_groups, (layout.tiles(rows),), operands, scoring, None if finished else logits,
        best, log_sums, rows, nodes, GROUP, layout, **layout.options,
    )  # fmt: skip
    launch(
        _best_of_rows, (rows,), logits, scoring, best, log_sums, log_probs, tokens,
        logits.stride(0), nodes, vocab, k, GROUP, padded(max(groups, k)), padded(k), PICK[0], num_warps=PICK[1],
    )  # fmt: skip
    return log_probs, tokens
