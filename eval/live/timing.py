"""One timed answer, from our decoder or from transformers' `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import sdpa_kernel

from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.sampling import Sampling
from drafthead.models.hardware import clock
from drafthead.models.loading.pretrained import Pretrained


@dataclass(frozen=True)
class Timed:
    token_ids: list[int]
    runs: list[int]  # how many tokens each step gave
    prefill_seconds: float
    decode_seconds: float
    setup_seconds: float = 0.0  # compiling and capturing


def decode_rate(answers: Sequence[Timed]) -> float | None:
    """Tokens per second, without the prefill and its token."""
    tokens, seconds = sum(sum(a.runs) for a in answers), sum(a.decode_seconds for a in answers)
    return tokens / seconds if tokens and seconds else None


def time_decoder(
    decoder: TreeDecoder,
    prompts: list[list[int]],
    tokens: int,
    sampling: Sampling,
    seed: int | list[int],
    batch_size: int = 1,
) -> list[Timed]:
    """One call. Each answer is charged the call's time in proportion to its tokens."""
    decoder.reset_prefix_cache()
    results = decoder.generate(
        prompts, max_new_tokens=tokens, seed=seed, batch_size=batch_size, **vars(sampling)
    )
    timing, total = decoder.scheduler.timing, max(sum(sum(r.runs) for r in results), 1)
    prefill, setup = timing.prefill / len(results), timing.setup / len(results)
    return [
        Timed(r.token_ids, r.runs, prefill, timing.decode * sum(r.runs) / total, setup)
        for r in results
    ]


class Transformers:
    """The same checkpoint, dtype and device in transformers, as most people would run it."""

    def __init__(self, base: Pretrained) -> None:
        from drafthead.models.hf.load import load_module

        self.base, self.device = base, base.model.device
        self.model = base.model.module
        if self.model is None and base.files:
            self.model, _ = load_module(base.files, base.model.dtype, self.device)

    def _generate(self, *args: Any, **settings: Any) -> torch.Tensor:
        from drafthead.models.hf.adapter import BACKENDS

        with sdpa_kernel(BACKENDS):  # cuDNN's would slow this baseline unfairly
            return self.model.generate(*args, **settings)

    def time(self, prompt: list[int], tokens: int, sampling: Sampling, seed: int) -> Timed:
        from transformers import StoppingCriteriaList

        first_token: list[float] = []

        def note_first_token(ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
            if not first_token:
                first_token.append(clock(self.device))
            return ids.new_zeros(1, dtype=torch.bool)

        def has_stop_string(ids: torch.Tensor, scores: object, **_: object) -> torch.Tensor:
            text = self.base.chat.tokenizer.decode(ids[0, len(prompt) :])
            return ids.new_full((1,), any(stop in text for stop in sampling.stop), dtype=torch.bool)

        settings: dict[str, Any] = {"do_sample": not sampling.greedy, "num_beams": 1}
        if not sampling.greedy:
            settings["temperature"] = float(sampling.temperature)
            settings |= {"top_k": sampling.top_k or 0, "top_p": sampling.top_p or 1.0}
            settings["min_p"] = sampling.min_p
        if sampling.stop_token_ids or sampling.ignore_eos:
            settings["eos_token_id"] = list(sampling.stop_ids(self.base.chat.stop_ids)) or None
        criteria = [note_first_token, has_stop_string] if sampling.stop else [note_first_token]
        ids = torch.tensor([prompt], device=self.device)
        torch.manual_seed(seed)
        started = clock(self.device)
        out = self._generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(tokens, self.base.model.context_length - len(prompt)),
            repetition_penalty=float(sampling.repetition_penalty),
            stopping_criteria=StoppingCriteriaList(criteria),
            pad_token_id=0,
            **settings,
        )
        decode_seconds, new = clock(self.device) - first_token[0], out[0, len(prompt) :].tolist()
        return Timed(new, [1] * (len(new) - 1), first_token[0] - started, decode_seconds)
