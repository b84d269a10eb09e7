"""Trials summed up as the content of results.json."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from drafthead.data.loops import loops
from drafthead.decoding.decoder import TreeDecoder
from drafthead.eval.benchmark import Trial
from drafthead.eval.metrics import acceptance_by_depth, tokens_per_step
from drafthead.eval.timing import Timed
from drafthead.models.hardware import describe

FORMAT_VERSION = 1


def _ratio(above: float | None, below: float | None) -> float | None:
    return above / below if above and below else None


def _rate(answers: Sequence[Timed]) -> float | None:
    """Tokens per second, without the prefill and its token."""
    return _ratio(sum(sum(a.runs) for a in answers), sum(a.decode_seconds for a in answers))


def _whole_rate(answers: Sequence[Timed]) -> float | None:
    seconds = sum(a.prefill_seconds + a.decode_seconds for a in answers)
    return _ratio(sum(len(a.token_ids) for a in answers), seconds)


def summarize(trials: Sequence[Trial], depth: int, batch_size: int = 1) -> dict[str, Any]:
    ours, plain = [t.speculative for t in trials], [t.plain for t in trials]
    theirs = [t.transformers for t in trials if t.transformers]
    runs = [run for answer in ours for run in answer.runs]
    straight = [answer for answer in ours if not loops(answer.token_ids)]
    straight_runs = [run for answer in straight for run in answer.runs]
    return {
        "tokens_per_step": tokens_per_step(runs),
        "tokens_per_second": _rate(ours),
        "speedup": _ratio(_rate(ours), _rate(plain)),
        "plain_tokens_per_second": _rate(plain),
        "transformers_tokens_per_second": _rate(theirs),
        "speedup_over_transformers": _ratio(_rate(ours), _rate(theirs)),
        "time_to_first_token": statistics.median(a.prefill_seconds for a in ours) * batch_size,
        "end_to_end_speedup": _ratio(_whole_rate(ours), _whole_rate(plain)),
        "acceptance_by_depth": acceptance_by_depth(runs, depth),
        "tokens_per_step_without_loops": tokens_per_step(straight_runs) if straight else None,
        "looping_answers": len(ours) - len(straight),
        "prompts": len(trials),
        "equal_to_plain": sum(t.difference is None for t in trials),
        "new_tokens": sum(len(a.token_ids) for a in ours),
        "steps": len(runs),
    }


def _tree(decoder: TreeDecoder) -> dict[str, Any]:
    """Width and depth are those of a head's search, so lookup alone has neither."""
    return decoder.tree.describe() | ({} if decoder.head else {"width": None, "depth": None})


def collect(trials: Sequence[Trial], decoder: TreeDecoder, batch_size: int = 1) -> dict[str, Any]:
    model, head, depth = decoder.base.model, decoder.head, decoder.engine.stepper.depth
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.group, []).append(trial)
    batch_size = min(batch_size, len(trials))
    return {
        "format_version": FORMAT_VERSION,
        **summarize(trials, depth, batch_size),
        "groups": {name: summarize(group, depth, batch_size) for name, group in groups.items()},
        "model": model.spec.name,
        "dtype": str(model.dtype).removeprefix("torch."),
        "hardware": describe(model.device),
        "versions": {name: version(name) for name in ("torch", "transformers")},
        "head_parameters": decoder.head_parameters if head else 0,
        "startup_seconds": sum(trial.speculative.setup_seconds for trial in trials),
        "tree": _tree(decoder) if depth else None,
        "batch_size": batch_size,
        "lookup": decoder.tree.lookup is not None,
        "invariant": decoder.invariant,
        "answers": [
            {
                "place": trial.prompt.place,
                "group": trial.group,
                "seed": trial.seed,
                "text": trial.text,
                **asdict(trial.speculative),
                "plain_decode_seconds": trial.plain.decode_seconds,
                "difference": trial.difference and asdict(trial.difference),
            }
            for trial in trials
        ],
    }
