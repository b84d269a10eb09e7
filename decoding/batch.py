"""A request, and the tensors in which a batch of them is decoded."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drafthead.decoding.sampling import Sampling, SamplingMode
from drafthead.kernels.structs import Sequences
from drafthead.models.cache import KVCache

GREEDY = Sampling()


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    max_new_tokens: int  # at least 1, and within the context
    seed: int = 0
    sampling: Sampling = GREEDY
    logprobs: bool = False


def sampling_mode(requests: Sequence[Request]) -> SamplingMode:
    """The cheapest mode that serves them all."""
    return SamplingMode(
        samples=any(not r.sampling.greedy for r in requests),
        truncates=any(r.sampling.truncates for r in requests),
        penalizes=any(r.sampling.repetition_penalty != 1 for r in requests),
        logprobs=any(r.logprobs for r in requests),
    )


@dataclass(frozen=True)
class DraftInputs:
    """The path that the last pass accepted, which the head's next `begin` gets."""

    features: Tensor  # [B, P, F]
    next_tokens: Tensor  # [B, P]
    positions: Tensor  # [B, P]; `cache.lengths` is a view of the first
    last: Tensor  # [B]: the index of the path's last node
    cache: Any  # the head's: None, a KVCache, or any object with its `lengths` and `load`


@dataclass(frozen=True)
class Batch:
    """All that one step hands to the next. Steps change it in place, as a CUDA graph needs."""

    text: Sequences
    logprobs: Tensor  # [B, S] fp32: of `text.tokens`, in a mode that computes them
    prompt_lengths: Tensor  # [B]
    seeds: Tensor  # [B]
    settings: Tensor  # [5, B] fp32: each sequence's `Sampling.as_numbers`
    stop_ids: Tensor  # [B, K], padded with -1
    cache: KVCache  # shares `text.lengths`
    draft_inputs: DraftInputs | None

    @property
    def size(self) -> int:
        return len(self.seeds)

    @property
    def cache_slots(self) -> int:
        return self.text.tokens.shape[1]

    @property
    def caches(self) -> list[Any]:
        """The base model's, then the head's if it has one."""
        inputs = self.draft_inputs
        if inputs is None or inputs.cache is None:
            return [self.cache]
        return [self.cache, inputs.cache]

    def _tensors(self) -> list[Tensor]:
        """All but the caches, each with the batch as its first axis."""
        own = [self.logprobs, self.prompt_lengths, self.seeds, self.settings.T, self.stop_ids]
        if inputs := self.draft_inputs:
            own += [inputs.features, inputs.next_tokens, inputs.positions, inputs.last]
        return [*self.text, *own]

    def load(self, batch_slots: Tensor, other: "Batch") -> None:
        """Copy the sequences of another batch into `batch_slots`."""
        for cache, source in zip(self.caches, other.caches, strict=True):
            cache.load(batch_slots, source)
        for target, source in zip(self._tensors(), other._tensors(), strict=True):
            if source.ndim > 1:
                target, source = target[:, : source.shape[1]], source[:, : target.shape[1]]
            target.index_copy_(0, batch_slots, source)

    def reset(self) -> None:
        """Make every sequence a finished one of one token, which no step or prefill advances."""
        self.text.lengths.zero_()
        for tensor in (self.prompt_lengths, self.text.limits, self.text.done):
            tensor.fill_(1)
        if inputs := self.draft_inputs:
            torch.sub(inputs.positions, inputs.positions[:, :1].clone(), out=inputs.positions)
