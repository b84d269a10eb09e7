"""Sampling settings, and what they do to logits."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drafthead.errors import InputError, require_count, require_flag, require_number
from drafthead.kernels import ops
from drafthead.kernels.structs import Truncation

MIN_TEMPERATURE = 1e-6  # below this, dividing by it risks overflow, and decoding is greedy
MAX_TEMPERATURE = 1e30  # far past where sampling is uniform, and short of fp32's overflow


@dataclass(frozen=True)
class Sampling:
    """One request's settings. The names are `generate`'s."""

    temperature: float = 0.0
    top_k: int | None = None  # None, 0 or -1: no limit
    top_p: float | None = None
    repetition_penalty: float = 1.0
    min_p: float | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        require_number("temperature", self.temperature, zero=True)
        require_number("repetition_penalty", self.repetition_penalty)
        require_flag("ignore_eos", self.ignore_eos)
        if self.top_k is not None:
            require_count("top_k", self.top_k, least=-1)
        if self.top_p is not None:
            require_number("top_p", self.top_p, most=1)
        if self.min_p is not None:
            require_number("min_p", self.min_p, most=1, zero=True)
        stop, stop_ids = _listed(self.stop), _listed(self.stop_token_ids)
        for string in stop:
            if not (isinstance(string, str) and string):
                raise InputError(f"Each of stop must be a non-empty string, not {string!r}.")
        for token in stop_ids:
            require_count("Each of stop_token_ids", token, least=0)
        # Plain Python values, which are hashable and can be stored as JSON
        plain: dict[str, Any] = {"stop": stop, "stop_token_ids": tuple(map(int, stop_ids))}
        for name in ("temperature", "top_k", "top_p", "repetition_penalty", "min_p"):
            if (value := getattr(self, name)) is not None:
                plain[name] = max(int(value), 0) if name == "top_k" else float(value)
        vars(self).update(plain)

    @property
    def greedy(self) -> bool:
        return self.temperature < MIN_TEMPERATURE

    @property
    def truncates(self) -> bool:
        return not self.greedy and bool(self.top_k or (self.top_p or 1) < 1 or self.min_p)

    def stop_ids(self, eos_ids: Sequence[int]) -> tuple[int, ...]:
        """Every token that ends an answer, given the model's own."""
        return (*(() if self.ignore_eos else eos_ids), *self.stop_token_ids)

    def recorded(self) -> dict[str, Any]:
        """For results and cache keys. The controls from `min_p` on appear only if they are set."""
        always = ("temperature", "top_k", "top_p", "repetition_penalty")
        return {name: value for name, value in vars(self).items() if value or name in always}

    def as_numbers(self, vocab: int) -> list[float]:
        """The fields of a `Truncation`, then the repetition penalty."""
        if self.greedy:
            return [0, vocab, 1, 0, self.repetition_penalty]
        top_k = min(self.top_k or vocab, vocab)
        temperature = min(self.temperature, MAX_TEMPERATURE)
        return [temperature, top_k, self.top_p or 1, self.min_p or 0, self.repetition_penalty]


def _listed(value: Any) -> tuple[Any, ...]:
    """None is no item, and a lone string or number is one."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return tuple(value)
    return () if value is None else (value,)


class SamplingMode(NamedTuple):
    """Which parts of sampling a step runs. Each mode has its own graph; the values are tensors."""

    samples: bool = False
    truncates: bool = False
    penalizes: bool = False
    logprobs: bool = False


def penalize(logits: Tensor, seen: Tensor, penalty: float | Tensor) -> Tensor:
    """Lower the logits [B, N, V] of the tokens `seen` [B, N, M] on each node's own path."""
    logits = logits.float()
    seen = seen.where(seen < logits.shape[-1], 0)  # an image counts as token 0
    old = logits.gather(-1, seen)
    return logits.scatter(-1, seen, torch.where(old < 0, old * penalty, old / penalty))


def truncate(logits: Tensor, settings: Sampling | Truncation) -> Tensor:
    """Set to -inf what top-k, then top-p, then min-p leave out. Ties with the last kept stay."""
    if isinstance(settings, Sampling):
        numbers = settings.as_numbers(logits.shape[-1])[:4]
        settings = Truncation(
            *(logits.new_full(logits.shape[:1], x, dtype=torch.float32) for x in numbers)
        )
    return torch.where(logits < ops.truncation_threshold(logits, settings), -math.inf, logits)


def scaled(logits: Tensor, temperature: Tensor) -> Tensor:
    """In fp32, over each sequence's `temperature` [B]. A greedy sequence's stay as they are."""
    return logits / temperature.where(temperature > 0, 1)[:, None, None]
