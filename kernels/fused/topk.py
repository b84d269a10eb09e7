"""Projection, noise, log-softmax and top-k in two launches.

The product's epilogue keeps the best score and the log-sum-exp of each group of columns. The k best
of a row lie in its k best groups, so the second launch reads only those.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, Struct, next_pow2
from drafthead.kernels.fused.gemm.mainloop import begin, place, product
from drafthead.kernels.fused.gemm.operands import prepare
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.quantization import Weight
from drafthead.kernels.structs import UNCALIBRATED, Calibration, Noise
from drafthead.kernels.twins import topk as twin

GOLDEN, MIX_1, MIX_2 = (tl.constexpr(c % 2**64) for c in (twin.GOLDEN, twin.MIX_1, twin.MIX_2))
LOWEST = tl.constexpr(-1e30)  # stands for -inf and NaN, which leaves -inf for what is not there
SPAN = tl.constexpr(64.0)  # scores that lie further below the best are not told apart
GROUP = 32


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
    scoring: Struct,
    VOCAB: tl.constexpr,
) -> tl.tensor:
    """`scoring` is the seeds, positions, token ids and temperatures, then the calibration."""
    x, scale = logits.to(tl.float32), scoring[4]
    if scoring[0] is not None:
        ids = col if scoring[2] is None else tl.load(scoring[2] + col, col < VOCAB, 0)
        seed, position = tl.load(scoring[0] + row // nodes), tl.load(scoring[1] + row)
        temperature = tl.load(scoring[3] + row // nodes)
        warmth, samples = tl.minimum(temperature, 1.0), temperature > 0
        divisor = scoring[6] * temperature / (scoring[4] + (scoring[5] - scoring[4]) * warmth)
        noisy = x / tl.where(samples, divisor, 1.0) + _gumbel(seed, position, ids)
        x = tl.where(samples, noisy * (scoring[6] * warmth), x * scale)
    else:
        x *= scale
    return tl.where(
        col < VOCAB, tl.minimum(tl.where(x > LOWEST, x, LOWEST), -LOWEST), -float("inf")
    )


@triton.jit(do_not_specialize=["rows", "nodes"])
def _best_of_groups(
    o: Struct, scoring: Struct, logits: tl.tensor, noisy: tl.tensor, best: tl.tensor,
    log_sums: tl.tensor, rows: Int, nodes: Int, GROUP: tl.constexpr, L: tl.constexpr,
    PDL: tl.constexpr,
) -> None:  # fmt: skip
    tile = tl.program_id(0)
    row, col = place(tile, L)
    x = product(o, begin(o, tile, rows, L, PDL), tile, rows, L)
    at, there = row * L.width + col[None, :], (row < rows) & (col < L.width)[None, :]
    if logits is not None:
        x = x.to(logits.dtype.element_ty)
        if noisy is None:
            tl.store(logits + at, x, there)
    x = _scores(x, tl.minimum(row, rows - 1), col[None, :], nodes, scoring, L.width)
    if noisy is not None:
        tl.store(noisy + at, x, there)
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
def _take_best(
    x: tl.tensor, top: tl.tensor, k: Int, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[K] with the k largest of x, `top` the first, and their places. A tie goes to the first.

    For more than one, a key holds the distance below `top` in fixed point, and then the place. So
    a round is one subtraction and one minimum, and 1,024 scores are ranked to within 2^-16.
    """
    size: tl.constexpr = x.shape[0]
    places = tl.arange(0, size)
    if K == 1:
        first = tl.min(tl.where(x == tl.max(x), places, size - 1), 0, keep_dims=True)
        values, found = top + tl.zeros([1], tl.float32), first
    else:
        steps: tl.constexpr = 2**32 // size
        below = tl.minimum(tl.maximum(top - x, 0.0) * (steps / SPAN), steps * (1 - 2.0**-16) - 2)
        below = tl.where(x == -float("inf"), steps - 1, below.to(tl.int32))
        keys = (below * size + places).to(tl.uint32, bitcast=True)
        taken, floor = tl.zeros([K], tl.uint32), tl.zeros([], tl.uint32)
        for rank in range(k):  # not unrolled: fetching the code would take longer than running it
            floor += tl.min(keys - floor)  # those already taken wrap around, and come last
            taken = tl.where(tl.arange(0, K) == rank, floor, taken)
            floor += 1
        values = top - (taken // size).to(tl.float32) * (SPAN / steps)
        found = (taken % size).to(tl.int32)
    return values, found


@triton.jit(do_not_specialize=["nodes", "k"])
def _best_of_rows(
    logits: tl.tensor, scoring: Struct, best: tl.tensor, log_sums: tl.tensor, log_probs: tl.tensor,
    tokens: tl.tensor, stride: Int, nodes: Int, k: Int, VOCAB: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    groups: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    row, group, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    logs = tl.load(log_sums + row * groups + group, group < groups, -float("inf"))
    tops = tl.load(best + row * groups + group, group < groups, -float("inf"))
    top = tl.max(tops)
    _, chosen = _take_best(tops, top, k, BLOCK_K)
    chosen = tl.where(ranks < k, chosen, groups)
    col = (chosen[:, None] * GROUP + tl.arange(0, GROUP)[None, :]).reshape(BLOCK_K * GROUP)
    x = tl.load(logits + row * stride + col, col < VOCAB, 0.0)
    normalizer = top + tl.log(tl.sum(tl.exp(logs - top)))
    values, places = _take_best(_scores(x, row, col, nodes, scoring, VOCAB), top, k, BLOCK_K)
    ids = tl.gather(chosen, places // GROUP, 0) * GROUP + places % GROUP
    if scoring[2] is not None:
        ids = tl.load(scoring[2] + ids, ranks < k)
    tl.store(log_probs + row * k + ranks, tl.minimum(values - normalizer, 0.0), ranks < k)
    tl.store(tokens + row * k + ranks, ids, ranks < k)


def top_tokens(
    x: Tensor,
    k: int,
    noise: Noise | None = None,
    token_ids: Tensor | None = None,
    calibration: Calibration = UNCALIBRATED,
    weight: Weight | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    batch, nodes, _ = x.shape
    operands, rows, layout = prepare(x, weight, bias, scored=True, noisy=noise is not None)
    vocab, finished = layout.width, layout.path == "parts" and layout.splits == 1 and bias is None
    logits = operands.x[0] if finished else x.new_empty(rows, vocab)
    groups = triton.cdiv(vocab, GROUP)
    best, log_sums = x.new_empty(2, rows, groups, dtype=torch.float32)
    log_probs = best.new_empty(batch, nodes, k)
    tokens = torch.empty_like(log_probs, dtype=torch.int64)
    seeds, positions, temperature = None, None, None
    if noise is not None:
        temperature, seeds, positions = (field.contiguous() for field in noise)
    token_ids = None if token_ids is None else token_ids.contiguous()
    # Drawing the noise again would take a row's one warp longer than all its other work.
    noisy = best.new_empty(rows, vocab) if noise is not None and k > 1 else None
    scoring = (seeds, positions, token_ids, temperature, *map(float, calibration))
    launch(
        _best_of_groups, (layout.tiles(rows),), operands, scoring, None if finished else logits,
        noisy, best, log_sums, rows, nodes, GROUP, layout, **layout.options,
    )  # fmt: skip
    if noisy is not None:
        logits, scoring = noisy, (None, None, token_ids, None, *UNCALIBRATED)
    block = next_pow2(max(groups, k), 32)
    launch(
        _best_of_rows, (rows,), logits, scoring, best, log_sums, log_probs, tokens,
        logits.stride(0), nodes, k, vocab, GROUP, block, next_pow2(k),
        num_warps=min(max(block // (512 if k == 1 else 1024), 1), 16),
    )  # fmt: skip
    return log_probs, tokens
