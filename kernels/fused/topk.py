"""The vocabulary projection, Gumbel noise, log-softmax and top-k, in two launches.

The GEMM's epilogue stores the maximum and the log-sum-exp of each group of columns. A row's top k
lie in its top k groups, so the second kernel reads only those.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Descriptor, Int, Struct, next_pow2
from drafthead.kernels.fused.gemm.mainloop import gemm_tile, prologue, tile_indices
from drafthead.kernels.fused.gemm.operands import launch_gemm, prepare_gemm
from drafthead.kernels.fused.runtime.launch import launch
from drafthead.kernels.fused.runtime.pdl import pdl_sync
from drafthead.kernels.quantization import Weight
from drafthead.kernels.structs import UNCALIBRATED, Calibration, Noise
from drafthead.kernels.twins import topk as twin

GOLDEN, MIX_1, MIX_2 = (tl.constexpr(c % 2**64) for c in (twin.GOLDEN, twin.MIX_1, twin.MIX_2))
MIN_SCORE = tl.constexpr(-1e30)  # replaces -inf and NaN logits, so that -inf marks only padding
SCORE_RANGE = tl.constexpr(64.0)  # scores further than this below the maximum tie
GROUP = 32


class Scoring(NamedTuple):
    """What turns logits into scores: a `Noise`, the columns' token ids, and a `Calibration`."""

    seeds: Tensor | None
    positions: Tensor | None
    token_ids: Tensor | None
    temperature: Tensor | None
    greedy: float
    sampled: float
    noise: float
    table: Tensor | None = None  # [3, columns], in place of those three
    columns: int | None = None


@triton.jit
def _splitmix64(state: tl.tensor, counter: tl.tensor) -> tl.tensor:
    x = state + (counter.to(tl.uint64) + 1) * GOLDEN
    x = (x ^ (x >> 30)) * MIX_1
    x = (x ^ (x >> 27)) * MIX_2
    return x ^ (x >> 31)


@triton.jit
def _gumbel(seed: tl.tensor, position: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    stream = _splitmix64(_splitmix64(seed.to(tl.uint64), tl.zeros_like(seed)), position)
    bits = ((_splitmix64(stream, token_ids) >> 1) | 1).to(tl.int64)
    u = tl.minimum(bits.to(tl.float32) * 2.0**-63, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4 + u / 5))))  # -log1p(-u) for a small u
    return -tl.log(tl.where(u < 1 / 16, series, -tl.log(1 - u)))


@triton.jit
def _scores(
    logits: tl.tensor, row: tl.tensor, col: tl.tensor, nodes: Int, scoring: Struct,
    VOCAB: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    x = logits.to(tl.float32)
    greedy, sampled, noise = scoring.greedy, scoring.sampled, scoring.noise
    if scoring.table is not None:
        column = scoring.table + row % scoring.columns
        greedy, sampled = tl.load(column), tl.load(column + scoring.columns)
        noise = tl.load(column + 2 * scoring.columns)
    if scoring.seeds is not None:
        ids = col if scoring.token_ids is None else tl.load(scoring.token_ids + col, col < VOCAB, 0)
        seed, position = tl.load(scoring.seeds + row // nodes), tl.load(scoring.positions + row)
        temperature = tl.load(scoring.temperature + row // nodes)
        blend, is_sampling = tl.minimum(temperature, 1.0), temperature > 0
        divisor = noise * temperature / (greedy + (sampled - greedy) * blend)
        noisy = x / tl.where(is_sampling, divisor, 1.0) + _gumbel(seed, position, ids)
        x = tl.where(is_sampling, noisy * (noise * blend), x * greedy)
    else:
        x *= greedy
    return tl.where(
        col < VOCAB, tl.minimum(tl.where(x > MIN_SCORE, x, MIN_SCORE), -MIN_SCORE), -float("inf")
    )


@triton.jit(do_not_specialize=["m", "nodes"])
def _group_max_kernel(
    args: Struct, x_tma: Descriptor, w_tma: Descriptor, scoring: Struct, logits: tl.tensor,
    scores: tl.tensor, group_max: tl.tensor, group_lse: tl.tensor, m: Int, nodes: Int,
    GROUP: tl.constexpr, CFG: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The GEMM, and each group's statistics. Stores the scores if asked, or else the logits."""
    tile = tl.program_id(0)
    row, col = tile_indices(tile, CFG)
    x = gemm_tile(args, (x_tma, w_tma), prologue(args, tile, m, CFG, PDL), tile, m, CFG)
    offs, mask = row * CFG.n + col[None, :], (row < m) & (col < CFG.n)[None, :]
    if logits is not None:
        x = x.to(logits.dtype.element_ty)
        if scores is None:
            tl.store(logits + offs, x, mask)
    x = _scores(x, tl.minimum(row, m - 1), col[None, :], nodes, scoring, CFG.n)
    if scores is not None:
        tl.store(scores + offs, x, mask)
    tile_groups: tl.constexpr = CFG.block_n // GROUP
    x = x.reshape(CFG.block_m, tile_groups, GROUP)
    x_max = tl.maximum(tl.max(x, 2), MIN_SCORE)
    x_sum = tl.maximum(tl.sum(tl.exp(x - x_max[:, :, None]), 2), 1.0)
    groups: tl.constexpr = (CFG.n + GROUP - 1) // GROUP
    group = (tile % CFG.tiles_n * tile_groups + tl.arange(0, tile_groups))[None, :]
    group_mask = (row < m) & (group < groups)
    tl.store(group_max + row * groups + group, x_max, group_mask)
    tl.store(group_lse + row * groups + group, x_max + tl.log(x_sum), group_mask)


@triton.jit
def _topk(
    x: tl.tensor, x_max: tl.tensor, k: Int, BLOCK_K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The values and indices [BLOCK_K] of the k largest of x. A tie goes to the lowest index.

    For k > 1, an integer key holds the distance below `x_max` in fixed point, and then the index.
    So a round is one subtraction and one minimum, and 1,024 scores are ranked to within 2^-16.
    """
    size: tl.constexpr = x.shape[0]
    index = tl.arange(0, size)
    if BLOCK_K == 1:
        first = tl.min(tl.where(x == tl.max(x), index, size - 1), 0, keep_dims=True)
        values, indices = x_max + tl.zeros([1], tl.float32), first
    else:
        levels: tl.constexpr = 2**32 // size
        distance = tl.maximum(x_max - x, 0.0) * (levels / SCORE_RANGE)
        distance = tl.minimum(distance, levels * (1 - 2.0**-16) - 2)
        distance = tl.where(x == -float("inf"), levels - 1, distance.to(tl.int32))
        keys = (distance * size + index).to(tl.uint32, bitcast=True)
        top_keys, floor = tl.zeros([BLOCK_K], tl.uint32), tl.zeros([], tl.uint32)
        for rank in range(k):  # not unrolled: fetching the code would take longer than running it
            floor += tl.min(keys - floor)  # keys that are already taken wrap around, and come last
            top_keys = tl.where(tl.arange(0, BLOCK_K) == rank, floor, top_keys)
            floor += 1
        values = x_max - (top_keys // size).to(tl.float32) * (SCORE_RANGE / levels)
        indices = (top_keys % size).to(tl.int32)
    return values, indices


@triton.jit(do_not_specialize=["nodes", "k"])
def _row_topk_kernel(
    logits: tl.tensor, scoring: Struct, group_max: tl.tensor, group_lse: tl.tensor,
    log_probs: tl.tensor, tokens: tl.tensor, stride: Int, nodes: Int, k: Int, VOCAB: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    pdl_sync(PDL)
    groups: tl.constexpr = (VOCAB + GROUP - 1) // GROUP
    row, group, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    lses = tl.load(group_lse + row * groups + group, group < groups, -float("inf"))
    maxima = tl.load(group_max + row * groups + group, group < groups, -float("inf"))
    row_max = tl.max(maxima)
    _, top_groups = _topk(maxima, row_max, k, BLOCK_K)
    top_groups = tl.where(ranks < k, top_groups, groups)
    col = (top_groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]).reshape(BLOCK_K * GROUP)
    x = tl.load(logits + row * stride + col, col < VOCAB, 0.0)
    row_lse = row_max + tl.log(tl.sum(tl.exp(lses - row_max)))
    values, indices = _topk(_scores(x, row, col, nodes, scoring, VOCAB), row_max, k, BLOCK_K)
    ids = tl.gather(top_groups, indices // GROUP, 0) * GROUP + indices % GROUP
    if scoring.token_ids is not None:
        ids = tl.load(scoring.token_ids + ids, ranks < k)
    tl.store(log_probs + row * k + ranks, tl.minimum(values - row_lse, 0.0), ranks < k)
    tl.store(tokens + row * k + ranks, ids, ranks < k)


def top_tokens(
    x: Tensor,
    k: int,
    noise: Noise | None = None,
    token_ids: Tensor | None = None,
    calibration: Calibration | Tensor = UNCALIBRATED,
    weight: Weight | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    batch, nodes, _ = x.shape
    args, m, config = prepare_gemm(x, weight, bias, topk=True, gumbel=noise is not None)
    vocab, has_logits = config.n, config.is_precomputed and bias is None and args.scales is None
    logits = args.x[0] if has_logits else x.new_empty(m, vocab)
    groups = triton.cdiv(vocab, GROUP)
    group_max, group_lse = x.new_empty(2, m, groups, dtype=torch.float32)
    log_probs = group_max.new_empty(batch, nodes, k)
    tokens = torch.empty_like(log_probs, dtype=torch.int64)
    seeds, positions, temperature = None, None, None
    if noise is not None:
        temperature, seeds, positions = (field.contiguous() for field in noise)
    token_ids = None if token_ids is None else token_ids.contiguous()
    # Store the noisy scores: drawing the noise again would dominate the second kernel's time.
    scores = group_max.new_empty(m, vocab) if noise is not None and k > 1 else None
    table: tuple[Tensor | None, int | None] = None, None
    if isinstance(calibration, Tensor):
        table = calibration.contiguous(), calibration.shape[1]
        calibration = UNCALIBRATED
    greedy, sampled, noise_weight = map(float, calibration)
    scoring = Scoring(
        seeds, positions, token_ids, temperature, greedy, sampled, noise_weight, *table
    )
    launch_gemm(
        _group_max_kernel, (config.num_tiles(m),), args, scoring, None if has_logits else logits,
        scores, group_max, group_lse, m, nodes, GROUP, config=config,
    )  # fmt: skip
    if scores is not None:
        logits, scoring = scores, Scoring(None, None, token_ids, None, *UNCALIBRATED)
    block = next_pow2(max(groups, k), 32)
    launch(
        _row_topk_kernel, (m,), logits, scoring, group_max, group_lse, log_probs, tokens,
        logits.stride(0), nodes, k, vocab, GROUP, block, next_pow2(k),
        num_warps=min(max(block // (512 if k == 1 else 1024), 1), 16),
    )  # fmt: skip
    return log_probs, tokens
