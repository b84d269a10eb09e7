"""Where top-k and top-p cut a row of logits."""

import math

from torch import Tensor


def truncation_threshold(logits: Tensor, k: int, p: float, temperature: float) -> Tensor:
    """[B, N, 1]: the lowest of logits [B, N, V] that top-k, and then top-p, keep. Ties stay."""
    if p == 1:
        return logits.topk(k).values[..., -1:]
    ranked = logits.sort(descending=True).values
    kept = ranked.masked_fill(ranked < ranked[..., k - 1 : k], -math.inf)
    probs = (kept.float() / temperature).softmax(-1)
    count = (probs.cumsum(-1) - probs < p).sum(-1, keepdim=True)
    return ranked.gather(-1, count.clamp(1, k) - 1)
