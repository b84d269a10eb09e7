"""The top-k tokens of a row of logits, and the Gumbel noise that makes its argmax a sample."""

import torch
from torch import Tensor

from drafthead.kernels.quantization import Weight
from drafthead.kernels.structs import UNCALIBRATED, Calibration, Noise
from drafthead.kernels.twins.gemm import linear

# SplitMix64's increment and multipliers (Steele, Lea and Flood, 2014), as signed integers.
GOLDEN = 0x9E3779B97F4A7C15 - 2**64
MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
MIX_2 = 0x94D049BB133111EB - 2**64


def _logical_shift(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (64 - bits)) - 1)  # torch's own shift is arithmetic


def splitmix64(state: Tensor, counter: Tensor | int) -> Tensor:
    """Output number `counter` of the SplitMix64 stream that starts at `state`."""
    x = state + (counter + 1) * GOLDEN
    x = (x ^ _logical_shift(x, 30)) * MIX_1
    x = (x ^ _logical_shift(x, 27)) * MIX_2
    return x ^ _logical_shift(x, 31)


def gumbel(seeds: Tensor, positions: Tensor, token_ids: Tensor) -> Tensor:
    """[B, N, V] standard Gumbel noise, a pure function of (seed, position, token id)."""
    streams = splitmix64(splitmix64(seeds, 0)[:, None], positions)
    bits = _logical_shift(splitmix64(streams[..., None], token_ids), 1) | 1
    # Large noise comes from u near 0, where floats are dense, so rare tokens can still win.
    u = (bits.float() * 2.0**-63).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-u))


def top_tokens(
    x: Tensor,
    k: int,
    noise: Noise | None = None,
    token_ids: Tensor | None = None,
    calibration: Calibration | Tensor = UNCALIBRATED,
    weight: Weight | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The log-probabilities and ids [B, N, k] of the top k logits, in descending order.

    The logits [B, N, V] are `x @ weight.T`, or x itself, plus any bias. `token_ids` [V] names the
    token of each column, for a draft vocabulary. With k = 1, a tie goes to the first column, as in
    transformers.

    `calibration` may be a tensor [3, M], of which node n takes column n % M.
    """
    logits = (x if weight is None else linear(x, weight)).float()
    logits = logits if bias is None else logits + bias
    if token_ids is None:
        token_ids = torch.arange(logits.shape[-1], device=logits.device)
    if isinstance(calibration, Tensor):
        calibration = calibration.repeat(1, x.shape[1] // calibration.shape[1])[..., None]
    greedy, sampled, noise_weight = calibration
    if noise is None:
        logits = logits * greedy
    else:  # a * logits + b * noise, rounded as `logits / temperature + noise` when uncalibrated
        temperature = noise.temperature[:, None, None]
        blend = temperature.clamp(max=1)
        divisor = noise_weight * temperature / (greedy + (sampled - greedy) * blend)
        noisy = logits / divisor + gumbel(noise.seeds, noise.positions, token_ids)
        logits = torch.where(temperature > 0, noisy * (noise_weight * blend), logits * greedy)
    best, columns = logits.max(-1, keepdim=True) if k == 1 else logits.topk(k)
    return (best - logits.logsumexp(-1, keepdim=True)).clamp(max=0), token_ids[columns]
