"""The logit at which top-k, top-p and min-p truncate a distribution."""

import math

import torch
from torch import Tensor

from drafthead.kernels.structs import Truncation


def truncation_threshold(logits: Tensor, truncation: Truncation) -> Tensor:
    """[B, N, 1] fp32. Top-k, then top-p, then min-p drop the logits [B, N, V] below it."""
    temperature, k, p, min_p = (x[:, None, None] for x in truncation)
    logits, vocab = logits.float(), logits.shape[-1]
    last = (k.long() - 1).expand(*logits.shape[:2], 1)
    if logits.is_cpu and (p == 1).all():  # skip the sort; on a GPU this check would synchronize
        ranked = logits.topk(int(k.masked_fill(k == vocab, 1).max())).values
        threshold = ranked.gather(-1, last.clamp(max=ranked.shape[-1] - 1))
    else:
        ranked = logits.sort(descending=True).values
        in_top_k = ranked.masked_fill(ranked < ranked.gather(-1, last), -math.inf)
        probs = (in_top_k / temperature).softmax(-1)
        count = (probs.cumsum(-1) - probs < p).sum(-1, keepdim=True).clamp(min=1)
        threshold = ranked.gather(-1, torch.where(p < 1, last.minimum(count - 1), last))
    threshold = threshold.masked_fill((k == vocab) & (p == 1), -math.inf)
    by_min_p = ranked[..., :1] + temperature * min_p.log()
    return torch.where(min_p > 0, threshold.maximum(by_min_p), threshold)
