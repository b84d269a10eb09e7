"""The training loop: steps, held-out checks, and saving the best head."""

import copy
import json
import logging
import math
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from drafthead.data.corpus import Corpus
from drafthead.data.packing import group, pack, row_shape, rows_in_order
from drafthead.decoding.trees import TreeBuilder
from drafthead.drafters.base import Drafter, Sample
from drafthead.drafters.storage import save_head
from drafthead.errors import InputError, require_count, require_flag, require_number
from drafthead.eval.metrics import acceptance_by_depth, tokens_per_step
from drafthead.eval.replay import replay
from drafthead.files import append_line, set_aside
from drafthead.models.base import BaseModel
from drafthead.models.hardware import describe, named_dtype
from drafthead.training.calibrate import calibrate
from drafthead.training.objective import LossSettings, Objective
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.stepper import TrainStep

log = logging.getLogger(__name__)

LOG_EVERY = 10  # steps between looks at the loss, each of which waits for the device


@dataclass(frozen=True)
class TrainSettings:
    """See `train` in configs/train.yaml."""

    max_steps: int
    max_seconds: float | None
    batch_tokens: int
    held_out: int
    checks: int
    capture: bool
    save_dtype: str

    def __post_init__(self) -> None:
        for name in ("max_steps", "batch_tokens", "held_out", "checks"):
            require_count(f"train.{name}", getattr(self, name))
        if self.max_seconds is not None:
            require_number("train.max_seconds", self.max_seconds)
        require_flag("train.capture", self.capture)
        named_dtype(self.save_dtype)


def train(
    model: BaseModel,
    head: Drafter,
    corpus: Corpus,
    tree: TreeBuilder,
    settings: TrainSettings,
    loss: LossSettings,
    optimizer: OptimizerSettings,
    seed: int,
    output_dir: Path,
    config: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Train `head`, save the best in `output_dir/head` with `config`, and return its figures."""
    corpus, held_out = _split(corpus, settings.held_out)
    start_head(model, head, corpus)
    captured = settings.capture and model.device.type == "cuda"
    objective = Objective(model, head.train(), loss)
    step = TrainStep(objective, optimizer, captured)
    shape = row_shape(corpus, settings.batch_tokens)
    rows, metrics = _shuffled_rows(corpus, shape, seed), output_dir / "metrics.jsonl"
    set_aside(metrics)

    best: dict[str, Any] = {}
    steps = tokens = checks = 0
    progress, started = 0.0, time.perf_counter()
    form = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"
    with tqdm(total=1.0, desc="Training", bar_format=form) as bar:
        while progress < 1:
            row = pack(corpus, next(rows), shape if captured else None)
            step(row, max(progress, (steps + 0.5) / settings.max_steps))
            steps, tokens = steps + 1, tokens + int((row.remaining > 0).sum())
            if steps == 1:  # compiling and capturing do not count against the time limit
                started = time.perf_counter()
            seconds = time.perf_counter() - started
            timed = seconds / settings.max_seconds if settings.max_seconds else 0
            progress = min(max(steps / settings.max_steps, timed), 1)
            check = int(progress * settings.checks) > checks
            if steps % LOG_EVERY and not check:
                continue

            value, *by_depth = step.losses.tolist()
            if not math.isfinite(value):
                kept = f"; {output_dir / 'head'} is the best head before that" if best else ""
                raise InputError(
                    f"The loss is {value} at step {steps}, so lower optimizer.lr{kept}."
                )
            record = {"step": steps, "tokens": tokens, "seconds": round(seconds, 1), "loss": value}
            record["loss_by_depth"] = by_depth
            if check:
                checks = int(progress * settings.checks)
                record |= _check(model, head, tree, held_out, objective.depth)
                if record["tokens_per_step"] >= best.get("tokens_per_step", 0):
                    first = not best  # an earlier run's head is set aside, and this run's replaced
                    best = record | {"tree": tree.describe(), "hardware": describe(model.device)}
                    dtype = named_dtype(settings.save_dtype)
                    save_head(head, output_dir / "head", dtype, best | {"config": config}, first)
            append_line(metrics, json.dumps(record))
            held = f", {best['tokens_per_step']:.2f} tokens per step held out" if best else ""
            bar.set_postfix_str(f"step {steps}, loss {value:.3f}{held}", refresh=False)
            bar.update(progress - bar.n)
    return best


@torch.no_grad()
def start_head(model: BaseModel, head: Drafter, corpus: Corpus) -> None:
    """Move a new head to the model's device, and give it its vocabulary and starting weights."""
    head.to(model.device)
    if head.token_ids is not None:
        head.token_ids.copy_(corpus.frequent_tokens(head.vocab_size, model.spec.vocab_size))
    head.attach(model)
    _, row = next(rows_in_order(corpus, model.device))
    _, features = model.forward(row.tokens, row.positions, layers=head.layers)
    embeddings = model.embed(row.tokens[0, row.after(1)[0]])
    head.initialize(model, Sample(features[0, row.starts[0]].float(), embeddings.float()))


def _split(corpus: Corpus, held_out: int) -> tuple[Corpus, Corpus]:
    if len(corpus) == 1:
        log.warning("There is one answer, so the checks use the text that is trained on.")
        return corpus, corpus
    return corpus.split(min(held_out, max(len(corpus) // 10, 1)))


def _shuffled_rows(corpus: Corpus, shape: tuple[int, int], seed: int) -> Iterator[list[int]]:
    random = np.random.default_rng(seed)
    while True:
        yield from group(corpus, random.permutation(len(corpus)).tolist(), shape)


def _check(
    model: BaseModel, head: Drafter, tree: TreeBuilder, text: Corpus, depth: int
) -> dict[str, Any]:
    """Calibrate the head on held-out text, and measure it there."""
    as_decoded = copy.deepcopy(head).to(model.dtype).eval()
    head.calibration = as_decoded.calibration = calibrate(model, as_decoded, text, depth)
    runs = [run for example in replay(model, as_decoded, tree, text) for run in example]
    return {
        "tokens_per_step": tokens_per_step(runs),
        "acceptance_by_depth": acceptance_by_depth(runs, tree.depth),
    }
