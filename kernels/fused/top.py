"""Noise, log-softmax and top-k in two launches: the best of each chunk, then the best of those."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import Int, as_rows, padded
from drafthead.kernels.structs import Noise
from drafthead.kernels.twins import top as twin

GOLDEN, MIX_1, MIX_2 = (tl.constexpr(c % 2**64) for c in (twin.GOLDEN, twin.MIX_1, twin.MIX_2))
LOWEST = tl.constexpr(-1e30)  # stands for -inf and NaN, so that -inf can mark a column as taken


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
def _take_best(x: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The K largest of x and their places, the first place winning a tie."""
    places, ranks = tl.arange(0, x.shape[0]), tl.arange(0, BLOCK_K)
    values, found = tl.full([BLOCK_K], -float("inf"), tl.float32), tl.zeros([BLOCK_K], tl.int32)
    for rank in range(K):
        best = tl.max(x)
        place = tl.min(tl.where(x == best, places, x.shape[0] - 1))
        values, found = tl.where(ranks == rank, best, values), tl.where(ranks == rank, place, found)
        x = tl.where(places == place, -float("inf"), x)
    return values, found


@triton.jit(do_not_specialize=["nodes"])
def _best_of_chunks(
    logits: tl.tensor, token_ids: tl.tensor, seeds: tl.tensor, positions: tl.tensor,
    best: tl.tensor, columns: tl.tensor, log_sums: tl.tensor,
    stride: Int, nodes: Int, temperature: float, sharpness: float,
    VOCAB: tl.constexpr, K: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    cols = chunk * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(logits + row * stride + cols, cols < VOCAB, 0.0).to(tl.float32)
    if seeds is not None:
        ids = cols if token_ids is None else tl.load(token_ids + cols, cols < VOCAB, 0)
        x = x / temperature + _gumbel(tl.load(seeds + row // nodes), tl.load(positions + row), ids)
    x *= sharpness
    x = tl.where(cols < VOCAB, tl.where(x > LOWEST, x, LOWEST), -float("inf"))
    at, ranks = row * tl.num_programs(1) + chunk, tl.arange(0, BLOCK_K)
    top = tl.max(x)
    tl.store(log_sums + at, top + tl.log(tl.sum(tl.exp(x - top))))
    values, places = _take_best(x, K, BLOCK_K)
    tl.store(best + at * K + ranks, values, ranks < K)
    tl.store(columns + at * K + ranks, chunk * BLOCK + places, ranks < K)


@triton.jit
def _best_of_rows(
    best: tl.tensor, columns: tl.tensor, log_sums: tl.tensor, token_ids: tl.tensor,
    log_probs: tl.tensor, tokens: tl.tensor, CHUNKS: tl.constexpr, K: tl.constexpr,
    BLOCK_CHUNKS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    chunks, at, ranks = tl.arange(0, BLOCK_CHUNKS), tl.arange(0, BLOCK), tl.arange(0, BLOCK_K)
    logs = tl.load(log_sums + row * CHUNKS + chunks, chunks < CHUNKS, -float("inf"))
    x = tl.load(best + row * CHUNKS * K + at, at < CHUNKS * K, -float("inf"))
    top = tl.max(logs)
    normalizer = top + tl.log(tl.sum(tl.exp(logs - top)))
    values, places = _take_best(x, K, BLOCK_K)
    ids = tl.load(columns + row * CHUNKS * K + places, ranks < K, 0)
    if token_ids is not None:
        ids = tl.load(token_ids + ids)
    tl.store(log_probs + row * K + ranks, tl.minimum(values - normalizer, 0.0), ranks < K)
    tl.store(tokens + row * K + ranks, ids, ranks < K)


def top_tokens(
    logits: Tensor,
    k: int,
    noise: Noise | None = None,
    token_ids: Tensor | None = None,
    sharpness: float = 1.0,
) -> tuple[Tensor, Tensor]:
    (batch, nodes, vocab), rows = logits.shape, as_rows(logits)
    # A warp's own maximum needs no barrier, and there are k of them in a row.
    block = min(padded(vocab, 32), 2048) if k == 1 else padded(int((vocab * k) ** 0.5), 32)
    chunks = triton.cdiv(vocab, block)
    best = rows.new_empty(len(rows), chunks, k, dtype=torch.float32)
    columns, log_sums = torch.empty_like(best, dtype=torch.int32), best.new_empty(best.shape[:2])
    log_probs = best.new_empty(batch, nodes, k)
    tokens = torch.empty_like(log_probs, dtype=torch.int64)
    token_ids = None if token_ids is None else token_ids.contiguous()
    seeds, positions, temperature = None, None, 1.0
    if noise is not None:
        seeds, positions = noise.seeds.contiguous(), noise.positions.contiguous()
        temperature = float(noise.temperature)
    _best_of_chunks[(len(rows), chunks)](
        rows, token_ids, seeds, positions, best, columns, log_sums, rows.stride(0), nodes,
        temperature, float(sharpness), vocab, k, padded(k), block, num_warps=_warps(block),
    )  # fmt: skip
    block = padded(chunks * k)
    _best_of_rows[(len(rows),)](
        best, columns, log_sums, token_ids, log_probs, tokens,
        chunks, k, padded(chunks), padded(k), block, num_warps=_warps(block),
    )  # fmt: skip
    return log_probs, tokens


def _warps(block: int) -> int:
    return min(max(block // 512, 1), 16)
