"""How the base model chooses its token at a node: the first half of the acceptance rule."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from drafthead.errors import require_count, require_number
from drafthead.kernels import ops
from drafthead.kernels.structs import Noise, Truncation
from drafthead.models.base import Projection

COLDEST = 1e-6  # below this, dividing by the temperature risks overflow and the choice is greedy


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None  # None or 0: no limit
    top_p: float | None = None
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, zero=True)
        require_number("repetition_penalty", self.repetition_penalty)
        if self.top_k is not None:
            require_count("top_k", self.top_k, least=0)
        if self.top_p is not None:
            require_number("top_p", self.top_p, most=1)
        for name, value in vars(self).items():  # a kernel takes no numpy scalar
            if value is not None:
                object.__setattr__(self, name, int(value) if name == "top_k" else float(value))

    @property
    def greedy(self) -> bool:
        return self.temperature < COLDEST


def penalize(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Lower the logits [B, N, V] of the tokens `seen` [B, N, M] on each node's own path."""
    logits = logits.float()
    seen = seen.where(seen < logits.shape[-1], 0)  # an image counts as token 0
    old = logits.gather(-1, seen)
    return logits.scatter(-1, seen, torch.where(old < 0, old * penalty, old / penalty))


def truncate(logits: Tensor, sampling: Sampling) -> Tensor:
    """Set to -inf what top-k, and then top-p, leave out. Tokens tied with the last one stay."""
    vocab = logits.shape[-1]
    k, p = min(sampling.top_k or vocab, vocab), sampling.top_p or 1
    if k == vocab and p == 1:
        return logits
    settings = (sampling.temperature, k, p, 0)
    fields = (logits.new_full(logits.shape[:1], x, dtype=torch.float32) for x in settings)
    threshold = ops.truncation_threshold(logits, Truncation(*fields))
    return torch.where(logits < threshold, -math.inf, logits)


def choose(
    hidden: Tensor, output: Projection, sampling: Sampling, noise: Noise | None, seen: Tensor | None
) -> Tensor:
    """The token [B, N] at each node. `noise` is None when greedy, and `seen` with no penalty."""
    truncates = noise is not None and (sampling.top_k or (sampling.top_p or 1) < 1)
    if seen is None and not truncates:
        return output.best(hidden, noise)
    logits = output(hidden)
    if seen is not None:
        logits = penalize(logits, seen, sampling.repetition_penalty)
    if truncates:
        logits = truncate(logits, sampling)
    return ops.top_tokens(logits, 1, noise)[1][..., 0]
