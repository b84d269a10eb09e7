"""Checks that speculative decoding leaves the base model's output as it is."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.result import Result
from drafthead.decoding.sampling import Sampling
from drafthead.errors import require_count, require_number
from drafthead.eval.live.benchmark import first_difference
from drafthead.eval.metrics import tokens_per_step
from drafthead.eval.prompts import Question
from drafthead.models.base import BaseModel

# The logit margin that rounding explains. bf16's spacing is 0.125 for a logit from 16 to 32.
ROUNDING = {torch.float32: 1e-3, torch.float16: 0.125, torch.bfloat16: 0.75}
BINS, MIN_PER_BIN = 10, 10


@dataclass(frozen=True)
class VerifySettings:
    """See configs/verify.yaml."""

    samples: int
    sample_tokens: int
    significance: float

    def __post_init__(self) -> None:
        require_count("verify.samples", self.samples)
        require_count("verify.sample_tokens", self.sample_tokens, least=2)
        require_number("verify.significance", self.significance, most=0.5)


class ExactnessChecker:
    """The tests of `drafthead verify`."""

    def __init__(
        self, decoder: TreeDecoder, questions: Sequence[Question], batch_size: int
    ) -> None:
        self.decoder, self.questions, self.batch_size = decoder, questions, batch_size
        self.model = decoder.base.model
        self.plain = TreeDecoder(decoder.base, invariant=decoder.invariant)
        self.rounding = ROUNDING[self.model.dtype]

    def _answers(
        self, decoder: TreeDecoder, asked: Sequence[Question], sampling: Sampling, tokens: int
    ) -> list[Result]:
        return decoder.generate(
            [question.ids for question in asked],
            max_new_tokens=tokens,
            seed=[question.seed for question in asked],
            batch_size=self.batch_size,
            **vars(sampling),
        )

    def equality(self, sampling: Sampling, tokens: int) -> dict[str, Any]:
        """Compare with plain decoding under the same seeds. They may differ only at a near tie."""
        ours = self._answers(self.decoder, self.questions, sampling, tokens)
        theirs = self._answers(self.plain, self.questions, sampling, tokens)
        differences = []
        for question, a, b in zip(self.questions, ours, theirs, strict=True):
            if a.token_ids != b.token_ids:
                differences.append(self._difference(question, a.token_ids, b.token_ids, sampling))
        return {
            "passed": all(difference["near_tie"] for difference in differences),
            "prompts": len(ours),
            "equal": len(ours) - len(differences),
            "tokens_per_step": tokens_per_step([run for result in ours for run in result.runs]),
            "differences": differences,
        }

    def _difference(
        self, question: Question, ours: list[int], plain: list[int], sampling: Sampling
    ) -> dict[str, Any]:
        place = {"place": question.prompt.place, "seed": question.seed}
        if ours[: (shared := min(len(ours), len(plain)))] == plain[:shared]:  # one is longer
            return place | {"position": shared, "logit_margin": None, "near_tie": False}
        found = first_difference(self.model, question.ids, ours, plain, sampling, question.seed)
        assert found is not None
        near_tie, at = found.logit_margin <= self.rounding, found.position
        if not (near_tie or sampling.greedy):  # or a near tie at the truncation threshold
            logits, probs = reference_probs(self.model, question.ids, plain[: at + 1], sampling)
            if not probs[-1].all():
                threshold = logits[-1][probs[-1] > 0].min()
                near_tie = bool(
                    (logits[-1, [ours[at], plain[at]]] - threshold).abs().min() <= self.rounding
                )
        near_tie &= not self.decoder.invariant
        return place | vars(found) | {"near_tie": near_tie}

    def fit(self, sampling: Sampling, settings: VerifySettings, seed: int) -> dict[str, Any]:
        """Pearson's chi-square test of sampled tokens against the base model's probabilities.

        Lay the vocabulary along [0, 1], likeliest first, each token as wide as its probability,
        and draw a point in the sampled token's interval. If sampling is exact, these points are
        independent and uniform for any vocabulary size (a probability integral transform).
        """
        repeated = itertools.islice(itertools.cycle(self.questions), settings.samples)
        asked = [replace(question, seed=seed + i) for i, question in enumerate(repeated)]
        results = self._answers(self.decoder, asked, sampling, settings.sample_tokens)
        random, points, impossible = torch.Generator().manual_seed(seed), [], 0
        for question, result in zip(asked, results, strict=True):
            logits, probs = reference_probs(self.model, question.ids, result.token_ids, sampling)
            sampled = torch.tensor(result.token_ids, device=logits.device)[:, None]
            own = probs.gather(1, sampled)
            tied = ((probs == own) * probs).sum(1).cpu()
            likelier = ((probs > own) * probs).sum(1).cpu()
            points.append(likelier + tied * torch.rand(len(tied), generator=random))
            threshold = logits.masked_fill(probs == 0, math.inf).amin(1, keepdim=True)
            impossible += int((logits.gather(1, sampled) < threshold - self.rounding).sum())
        statistic, bins, p_value = uniformity(torch.cat(points))
        return {
            "passed": p_value >= settings.significance and not impossible,
            "samples": len(results),
            "tokens": sum(map(len, points)),
            "tokens_per_step": tokens_per_step([run for result in results for run in result.runs]),
            "impossible_tokens": impossible,
            "chi_square": statistic,
            "degrees_of_freedom": bins - 1,
            "p_value": p_value,
        }


def uniformity(points: Tensor) -> tuple[float, int, float]:
    """Pearson's statistic for points that should be uniform on [0, 1], its bins and its p-value."""
    bins = max(min(BINS, len(points) // MIN_PER_BIN), 2)
    counts = torch.bincount((points * bins).long().clamp(0, bins - 1), minlength=bins).double()
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    p_value = torch.special.gammaincc(statistic.new_tensor((bins - 1) / 2), statistic / 2)
    return float(statistic), bins, float(p_value)


@torch.no_grad()
def reference_probs(
    model: BaseModel, prompt: list[int], answer: list[int], sampling: Sampling
) -> tuple[Tensor, Tensor]:
    """The penalized logits and the sampling distribution [T, V] of each answer token.

    Independent of the decoder: one forward pass with no tree, and transformers' logits processors.
    """
    from transformers import (
        MinPLogitsWarper,
        RepetitionPenaltyLogitsProcessor,
        TopKLogitsWarper,
        TopPLogitsWarper,
    )

    tokens: Any = torch.tensor([prompt + answer[:-1]], device=model.device)
    hidden, _ = model.forward(tokens, torch.arange(tokens.shape[1], device=model.device)[None])
    logits: Any = model.output(hidden[:, len(prompt) - 1 :])[0].float()
    if sampling.repetition_penalty != 1:
        penalize = RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty))
        rows = enumerate(logits.split(1), len(prompt))
        logits = torch.cat([penalize(tokens[:, :end], row) for end, row in rows])
    scores = logits / sampling.temperature
    if sampling.top_k:
        scores = TopKLogitsWarper(sampling.top_k)(tokens, scores)
    if (sampling.top_p or 1) < 1:
        kept = TopPLogitsWarper(sampling.top_p or 1)(tokens, scores) > -math.inf
        last = scores.masked_fill(~kept, math.inf).amin(1, keepdim=True)
        scores = scores.masked_fill(scores < last, -math.inf)  # transformers cuts a tie anywhere
    if sampling.min_p:
        scores = MinPLogitsWarper(sampling.min_p)(tokens, scores)
    return logits, scores.double().softmax(-1)
