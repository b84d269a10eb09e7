"""Bootstrap confidence intervals over prompts, for the `answers` of results.json."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

Answer = Mapping[str, Any]
Interval = list[float]  # its two ends

RESAMPLES, CHUNK, LEVEL = 2000, 100, 0.95


@dataclass(frozen=True)
class Comparison:
    """Of tokens per step, on the prompts that two runs share."""

    difference: float
    interval: Interval | None
    wins: int  # prompts on which the first run is ahead
    losses: int
    prompts: int


def _interval(
    answers: Sequence[Answer], values: np.ndarray, metric: Callable[..., np.ndarray]
) -> Interval | None:
    """For a function of the column sums of `values`. A conversation is resampled as a unit."""
    owners = [answer.get("conversation", index) for index, answer in enumerate(answers)]
    distinct, owner = np.unique(owners, return_inverse=True)
    if (count := len(distinct)) < 2:
        return None
    sums = np.zeros((count, values.shape[1]))
    np.add.at(sums, owner, values)
    random, blocks = np.random.default_rng(0), range(RESAMPLES // CHUNK)
    draws = (random.integers(count, size=(CHUNK, count)) for _ in blocks)
    totals = np.concatenate([sums.T[:, drawn].sum(-1).T for drawn in draws])
    with np.errstate(all="ignore"):  # a draw may hold only answers without a step
        metrics = metric(*totals.T)
    if not (metrics := metrics[np.isfinite(metrics)]).size:
        return None
    return np.quantile(metrics, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist()


def _steps(answers: Sequence[Answer]) -> np.ndarray:
    """[answers, 2]: tokens after the first, and steps."""
    return np.array([(sum(answer["runs"]), len(answer["runs"])) for answer in answers], float)


def tokens_per_step_interval(answers: Sequence[Answer]) -> Interval | None:
    return _interval(answers, _steps(answers), np.divide)


def intervals(answers: Sequence[Answer], batch_size: int) -> dict[str, Interval | None]:
    """In a batch an answer has no time of its own, so the speedup has no interval."""
    speedup = None
    if batch_size == 1 and answers[0]["plain_decode_seconds"] is not None:
        rows = []
        for a in answers:
            tokens, plain_seconds = sum(a["runs"]), a["plain_decode_seconds"]
            rows.append((tokens, a["decode_seconds"], a.get("plain_steps", tokens), plain_seconds))
        speedup = _interval(answers, np.array(rows), lambda n, s, m, t: (n / s) / (m / t))
    return {"tokens_per_step": tokens_per_step_interval(answers), "speedup": speedup}


def compare(ours: Sequence[Answer], theirs: Sequence[Answer]) -> Comparison | None:
    """A paired bootstrap: both runs get the same resamples, so prompt difficulty cancels."""

    def key(answer: Answer) -> tuple[str, int]:
        return answer.get("prompt", answer["place"]), answer.get("turn", 1)

    waiting: dict[tuple[str, int], list[Answer]] = {}  # a benchmark may repeat a prompt
    for answer in theirs:
        waiting.setdefault(key(answer), []).append(answer)
    pairs = [(a, waiting[key(a)].pop(0)) for a in ours if waiting.get(key(a))]
    if not (pairs := [(a, b) for a, b in pairs if a["runs"] and b["runs"]]):
        return None
    first, second = zip(*pairs, strict=True)
    values = np.hstack([_steps(first), _steps(second)])

    def gap(tokens: Any, steps: Any, their_tokens: Any, their_steps: Any) -> Any:
        return tokens / steps - their_tokens / their_steps

    each, interval = gap(*values.T), _interval(first, values, gap)
    wins, losses = int((each > 0).sum()), int((each < 0).sum())
    return Comparison(float(gap(*values.sum(0))), interval, wins, losses, len(pairs))
