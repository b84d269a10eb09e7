"""Aggregating trials into the content of results.json."""

import platform
import statistics
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module
from typing import Any

from drafthead.data.distill.repetition import loops
from drafthead.decoding.decoder import TreeDecoder
from drafthead.eval.live.benchmark import Trial
from drafthead.eval.live.timing import Timed, decode_rate
from drafthead.eval.metrics import acceptance_by_depth, tokens_per_step
from drafthead.eval.report.intervals import intervals
from drafthead.eval.results_format import DEFINITIONS, FORMAT_VERSION
from drafthead.kernels import ops
from drafthead.models.hardware import describe


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _end_to_end_rate(answers: Sequence[Timed]) -> float | None:
    seconds = sum(a.prefill_seconds + a.decode_seconds for a in answers)
    return _ratio(sum(len(a.token_ids) for a in answers), seconds)


def summarize(trials: Sequence[Trial], depth: int, batch_size: int = 1) -> dict[str, Any]:
    ours, plain = [t.speculative for t in trials], [t.plain for t in trials if t.plain]
    theirs = [t.transformers for t in trials if t.transformers]
    runs = [run for answer in ours for run in answer.runs]
    without_loops = [answer for answer in ours if not loops(answer.token_ids)]
    runs_without_loops = [run for answer in without_loops for run in answer.runs]
    first_token = statistics.median(a.prefill_seconds for a in ours) * batch_size
    return {
        "tokens_per_step": tokens_per_step(runs),
        "tokens_per_second": decode_rate(ours),
        "speedup": _ratio(decode_rate(ours), decode_rate(plain)),
        "plain_tokens_per_second": decode_rate(plain),
        "transformers_tokens_per_second": decode_rate(theirs),
        "speedup_over_transformers": _ratio(decode_rate(ours), decode_rate(theirs)),
        "time_to_first_token": first_token if plain else None,
        "end_to_end_speedup": _ratio(_end_to_end_rate(ours), _end_to_end_rate(plain)),
        "acceptance_by_depth": acceptance_by_depth(runs, depth),
        "tokens_per_step_without_loops": tokens_per_step(runs_without_loops)
        if without_loops
        else None,
        "looping_answers": len(ours) - len(without_loops),
        "prompts": len(trials),
        "equal_to_plain": sum(t.difference is None for t in trials) if plain else None,
        "new_tokens": sum(len(a.token_ids) for a in ours),
        "steps": len(runs),
    }


def _tree(decoder: TreeDecoder) -> dict[str, Any]:
    """Width and depth are those of a head's search, so lookup alone has neither."""
    return decoder.tree.describe() | ({} if decoder.head else {"width": None, "depth": None})


def _answer(trial: Trial) -> dict[str, Any]:
    question, plain = trial.question, trial.plain
    return {
        "place": question.prompt.place,
        "conversation": question.conversation,
        "turn": question.turn,
        "group": trial.group,
        "seed": question.seed,
        "prompt": question.prompt.messages[-1]["content"],
        "tools": question.prompt.tools,
        "chat_template_kwargs": question.prompt.chat_template_kwargs,
        "text": trial.text,
        **asdict(trial.speculative),
        "plain_steps": plain and len(plain.runs),
        "plain_prefill_seconds": plain and plain.prefill_seconds,
        "plain_decode_seconds": plain and plain.decode_seconds,
        "difference": trial.difference and asdict(trial.difference),
    }


def provenance(decoder: TreeDecoder) -> dict[str, Any]:
    """The model, its template's variables, the hardware and the library versions."""
    model, template = decoder.base.model, decoder.base.chat.template
    libraries = ["drafthead", "torch", "transformers"] + ["triton"] * ops.uses_triton(model.device)
    versions = {name: str(import_module(name).__version__) for name in libraries}
    return {
        "model": model.spec.name,
        "dtype": str(model.dtype).removeprefix("torch."),
        "quant": model.quant,
        "chat_template_kwargs": dict(template.kwargs),
        "template_date": template.date,
        "hardware": describe(model.device),
        "versions": versions | {"python": platform.python_version()},
    }


def collect(trials: Sequence[Trial], decoder: TreeDecoder, batch_size: int = 1) -> dict[str, Any]:
    model, head, depth = decoder.base.model, decoder.head, decoder.scheduler.runner.depth
    groups: dict[str, list[Trial]] = {}
    for trial in trials:
        groups.setdefault(trial.group, []).append(trial)
    batch_size = min(batch_size, len(trials))
    answers = [_answer(trial) for trial in trials]
    return {
        "format_version": FORMAT_VERSION,
        "mode": "live" if trials[0].plain else "replay",
        **summarize(trials, depth, batch_size),
        "intervals": intervals(answers, batch_size),
        "groups": {name: summarize(group, depth, batch_size) for name, group in groups.items()},
        **provenance(decoder),
        "head_parameters": decoder.head_parameters if head else 0,
        "startup_seconds": sum(trial.speculative.setup_seconds for trial in trials),
        "tree": _tree(decoder) if depth else None,
        "batch_size": batch_size,
        "lookup": decoder.tree.lookup is not None,
        "invariant": decoder.invariant,
        "why_not_captured": model.why_not_captured if model.device.type == "cuda" else None,
        "verifier": decoder.verifier.describe(),
        "lossy": not decoder.verifier.lossless,
        "definitions": DEFINITIONS,
        "answers": answers,
    }
