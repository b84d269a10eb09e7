"""Confidence intervals: a bootstrap over the prompts of results.json, and Student's over seeds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

Answer = Mapping[str, Any]
Interval = list[float]  # its two ends

RESAMPLES, CHUNK, LEVEL = 2000, 100, 0.95


class Estimate(NamedTuple):
    value: float
    interval: Interval | None = None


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


def over_seeds(estimates: Sequence[Estimate]) -> Estimate:
    """Their mean. The seeds share their prompts, so more seeds do not shrink that error.

    The half-width is the root of the summed squares of Student's and the mean one over prompts.
    """
    if (count := len(estimates)) == 1:
        return estimates[0]
    values = np.array([estimate.value for estimate in estimates], float)
    widths = [each.interval[1] - each.interval[0] for each in estimates if each.interval]
    seeds = _student_quantile(count - 1) * values.std(ddof=1) / np.sqrt(count)
    mean, reach = float(values.mean()), float(np.hypot(seeds, np.mean(widths or [0]) / 2))
    return Estimate(mean, [mean - reach, mean + reach] if np.ptp(values) or widths else None)


def _student_quantile(freedom: int) -> float:
    """With t = sqrt(freedom) tan(a), the density of a is proportional to cos(a)^(freedom - 1)."""
    edges = np.linspace(0, np.pi / 2, 2001)
    mass = np.cumsum(np.cos((edges[1:] + edges[:-1]) / 2) ** (freedom - 1))
    return np.sqrt(freedom) * np.tan(np.interp(LEVEL * mass[-1], mass, edges[1:]))
