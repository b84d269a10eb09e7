"""The training loop: steps, held-out checks, and saving the best head."""

import copy
import logging
import math
import shlex
import time
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from tqdm.auto import tqdm

from drafthead.data.corpus import Corpus
from drafthead.data.packing import row_shape, rows_in_order
from drafthead.decoding.trees import TreeBuilder
from drafthead.drafters.base import Drafter, Sample
from drafthead.drafters.storage.saving import kind_of
from drafthead.errors import InputError
from drafthead.eval.metrics import acceptance_by_depth, tokens_per_step
from drafthead.eval.replay.replayer import replay
from drafthead.memory import naming_memory
from drafthead.models.base import BaseModel
from drafthead.models.distributed import ALONE, Processes
from drafthead.models.hardware import describe, named_dtype
from drafthead.training import resuming
from drafthead.training.batches import shuffled_batches
from drafthead.training.calibrate import calibrate
from drafthead.training.checkpoints import Checkpoint
from drafthead.training.learner import Learner, TrainSettings
from drafthead.training.losses import LossSettings
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.output import Output
from drafthead.training.signals import deferred_stop

log = logging.getLogger(__name__)

LOG_EVERY = 10  # steps between looks at the loss, each of which waits for the device


@naming_memory("training")
def train(
    model: BaseModel,
    head: Drafter,
    corpus: Corpus,
    tree: TreeBuilder,
    settings: TrainSettings,
    loss: LossSettings,
    optimizer: OptimizerSettings,
    seed: int,
    output: Output,
    *,
    fine_tune: bool = False,
    processes: Processes = ALONE,
) -> dict[str, Any]:
    """Train `head`, save the best in `output`, and return that one's figures.

    With `fine_tune`, the head keeps the weights and the draft vocabulary that it comes with.
    """
    step_tokens = settings.batch_tokens * settings.accumulate * processes.count
    decisive = {"model": model.spec.fingerprint, "drafter": kind_of(head), "seed": seed}
    decisive |= {"model.quant": model.quant}
    decisive |= {"data": resuming.fingerprint(corpus), resuming.STEP_TOKENS: step_tokens}
    decisive |= resuming.dotted(
        drafter=head.options,
        loss=asdict(loss),
        optimizer=asdict(optimizer),
        tree=tree.describe(),
        train={key: getattr(settings, key) for key in ("max_steps", "max_seconds", "held_out")},
    )
    at, checkpoint = processes.on_main(lambda: output.start(decisive))
    corpus, held_out = _split(corpus, settings.held_out)
    if checkpoint is None and not fine_tune:
        start_head(model, head, corpus)
    learner = Learner(model, head, corpus, settings, loss, optimizer, processes, checkpoint)
    del checkpoint
    batches = shuffled_batches(corpus, row_shape(corpus, step_tokens), seed, done=at.step)

    def record(check: bool, logged: bool = True) -> dict[str, Any]:
        figures = at.figures()
        if check:
            figures |= _check(model, head, tree, held_out, learner.step.objective.depth)
            about = {"tree": tree.describe(), "hardware": describe(model.device), "run": at.run}
            output.offer(head, named_dtype(settings.save_dtype), figures | about)
        if logged:
            output.logger.log(figures)
        return output.best

    def save() -> None:
        state = head.state_dict(), learner.step.optimizer_state()
        made = Checkpoint(at, decisive, *state, resuming.random_states(model.device, processes))
        processes.on_main(lambda: output.checkpoints.save(made, last=progress == 1))

    best = processes.on_main(lambda: output.best)
    progress, saved_at, started = settings.progress(at.step, at.seconds), at.seconds, None
    form, quiet = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}", not processes.is_main
    bar = tqdm(desc="Training", total=1.0, initial=progress, bar_format=form, disable=quiet)
    with deferred_stop() as stop, bar:
        stopping = 0  # the signal that all have heard of
        while progress < 1 and not stopping:
            midway = max(progress, (at.step + 0.5) / settings.max_steps)
            at.step, at.tokens = at.step + 1, at.tokens + learner.learn(next(batches), midway)
            if started is None:  # compiling and capturing do not count against the time limit
                started = time.perf_counter() - at.seconds
            # All processes go by one clock, and stop if any of them was told to.
            news = processes.gather((time.perf_counter() - started, stop.signal))
            at.seconds, stopping = news[0][0], max(signal for _, signal in news)
            before, progress = progress, settings.progress(at.step, at.seconds)
            check = int(progress * settings.checks) > int(before * settings.checks)
            logs, every = check or at.step % LOG_EVERY == 0, settings.checkpoint_seconds
            due = every is not None and at.seconds - saved_at >= every
            saves = due or check or stopping  # the last step has a check
            if not (logs or saves):
                continue

            at.losses = learner.step.losses.tolist()
            if not math.isfinite(value := at.losses[0]):
                kept = f"; {output.head} is the best head before that" if best else ""
                wider = ", or set a wider model.dtype than float16" * (model.dtype == torch.float16)
                raise InputError(
                    f"The loss is {value} at step {at.step}, so lower optimizer.lr{wider}{kept}."
                )
            if logs:
                best = processes.on_main(partial(record, check))
            if saves:  # after the check, which a resumed run would otherwise miss
                save()
                saved_at = at.seconds
            held = f", {best['tokens_per_step']:.2f} tokens per step held out" if best else ""
            bar.set_postfix_str(f"step {at.step}, loss {value:.3f}{held}", refresh=False)
            bar.update(progress - bar.n)
        if stopping:
            stop.signal = stopping
            bar.close()
            log.warning(
                "Saved after step %d. To go on, repeat the command with resume=true output_dir=%s",
                at.step,
                shlex.quote(str(output.folder)),
            )
    # A run that was already at its limit has had no check, and may have lost its head.
    return best or processes.on_main(partial(record, check=True, logged=False))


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
