"""The training loop. `Trainer.train` is the loop, and `Trainer.train_step` is one step of it."""

import logging
import math
import shlex
import time
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch
from tqdm.auto import tqdm

from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack, row_shape, rows_in_order
from drafthead.decoding.trees import TreeBuilder
from drafthead.drafters.base import Drafter, Sample
from drafthead.drafters.storage.saving import kind_of
from drafthead.errors import InputError
from drafthead.memory import explain_oom
from drafthead.models.base import BaseModel
from drafthead.models.distributed import ALONE, Processes
from drafthead.models.hardware import describe, named_dtype
from drafthead.models.loading.weights import check_shapes
from drafthead.training import resuming
from drafthead.training.batches import shuffled_batches, split_into_micro_batches, with_margin
from drafthead.training.checkpoints import Checkpoint
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.run_folder import RunFolder
from drafthead.training.settings import TrainSettings
from drafthead.training.signals import deferred_stop
from drafthead.training.train_step import AccumulatingStep, TrainStep
from drafthead.training.validation import split_held_out, validate

log = logging.getLogger(__name__)

LOG_EVERY = 10  # steps; reading the loss synchronizes with the GPU
BAR_FORMAT = "{l_bar}{bar}| {elapsed}<{remaining}{postfix}"


class Trainer:
    """Trains `head` against the frozen `model`, from the folder's checkpoint if it resumes one.

    With `fine_tune`, the head starts from its own weights and draft vocabulary.
    """

    @explain_oom("training")
    def __init__(
        self,
        model: BaseModel,
        head: Drafter,
        corpus: Corpus,
        tree: TreeBuilder,
        settings: TrainSettings,
        loss: LossSettings,
        optimizer: OptimizerSettings,
        seed: int,
        folder: RunFolder,
        *,
        fine_tune: bool = False,
        processes: Processes = ALONE,
    ) -> None:
        self.model, self.head, self.tree, self.settings = model, head, tree, settings
        self.folder, self.processes = folder, processes
        self.micro_batches = settings.accumulate * processes.count  # in a step, over all ranks
        step_tokens = settings.batch_tokens * self.micro_batches

        # What decides the weights. A checkpoint stores it, and a resumed run must match it.
        self.run_settings = {
            "model": model.spec.fingerprint,
            "drafter": kind_of(head),
            "seed": seed,
            "model.quant": model.quant,
            "data": corpus.fingerprint(),
            resuming.STEP_TOKENS: step_tokens,
        } | resuming.dotted(
            drafter=head.options,
            loss=asdict(loss),
            optimizer=asdict(optimizer),
            tree=tree.describe(),
            train={key: getattr(settings, key) for key in ("max_steps", "max_seconds", "held_out")},
        )
        if head.max_depth:  # it overrides `loss.depth`, so skip that when resuming
            del self.run_settings["loss.depth"]
        self.state, checkpoint = processes.on_main(lambda: folder.start(self.run_settings))
        self.best = processes.on_main(lambda: folder.best)

        self.corpus, self.held_out = split_held_out(corpus, settings.held_out)
        step_shape = row_shape(self.corpus, step_tokens)
        self.batches = shuffled_batches(self.corpus, step_shape, seed, skip=self.state.step)
        self._load_weights(checkpoint, fine_tune)

        objective = Objective(model, head.train(), loss)
        captured = settings.capture and model.device.type == "cuda" and model.can_capture_prefill
        self.shape = row_shape(self.corpus, settings.batch_tokens)  # of a micro-batch
        self.step_fn: TrainStep | AccumulatingStep
        if self.micro_batches == 1 and not optimizer._target_:
            self.step_fn = TrainStep(objective, optimizer, captured)
        else:
            self.step_fn = AccumulatingStep(objective, optimizer, captured, processes)
            self.shape = with_margin(self.shape)

        if not processes.is_main:  # or dropout would drop the same units on every rank
            torch.manual_seed(torch.initial_seed() + processes.rank)
        if checkpoint is not None:
            self.step_fn.load_optimizer_state(checkpoint.optimizer)
            resuming.restore_rng(checkpoint.random, model.device, processes.rank)
        self._started: float | None = None
        self._saved_at = self.state.seconds

    def _load_weights(self, checkpoint: Checkpoint | None, fine_tune: bool) -> None:
        head = self.head
        if checkpoint is not None:
            shapes = {name: tensor.shape for name, tensor in head.state_dict().items()}
            check_shapes(checkpoint.head, shapes, "The checkpoint")
            head.load_state_dict(checkpoint.head)
        elif not fine_tune:
            initialize_head(self.model, head, self.corpus)
        if checkpoint is None and self.processes.count > 1:  # devices may round differently
            weights = head.state_dict().items()
            head.load_state_dict(self.processes.on_main(lambda: {n: t.cpu() for n, t in weights}))
        head.to(self.model.device).attach(self.model)

    @property
    def progress(self) -> float:
        return self.settings.progress(self.state.step, self.state.seconds)

    @explain_oom("training")
    def train(self) -> dict[str, Any]:
        """Train to the step or time limit, and return the best head's metrics."""
        validations, stop_signal = self.settings.checks, 0
        with deferred_stop() as stop, self._progress_bar() as bar:
            while self.progress < 1 and not stop_signal:
                before = self.progress
                self.train_step(next(self.batches))
                stop_signal = self._sync_ranks(stop.signal)

                # Validations are evenly spaced, and the last step has one.
                should_validate = int(self.progress * validations) > int(before * validations)
                should_log = should_validate or self.state.step % LOG_EVERY == 0
                should_save = should_validate or stop_signal or self._checkpoint_is_due()
                if should_log or should_save:
                    self._read_losses()
                    if should_log:
                        self.best = self.processes.on_main(partial(self._log, should_validate))
                    if should_save:  # after the validation, which a resumed run would miss
                        self.save_checkpoint()
                    self._show_progress(bar)

            if stop_signal:
                stop.signal = stop_signal  # so that every rank exits with it
                bar.close()
                log.warning(
                    "Saved after step %d. To resume, repeat the command with resume=true "
                    "output_dir=%s",
                    self.state.step,
                    shlex.quote(str(self.folder.path)),
                )
        if not self.best:  # a finished run was resumed, and its head is gone
            self.processes.on_main(self._validate_and_save_best)
        return self.processes.on_main(lambda: self.folder.best)

    def train_step(self, examples: Sequence[int]) -> None:
        """Forward, backward and one optimizer step, on this rank's share of the examples."""
        corpus, state = self.corpus, self.state
        # The LR schedule is read at the step's midpoint, so that no step has an LR of 0.
        progress = max(self.progress, (state.step + 0.5) / self.settings.max_steps)
        padded = self.shape if self.step_fn.captured else None  # a CUDA graph has static shapes
        if isinstance(self.step_fn, TrainStep):
            self.step_fn(pack(corpus, examples, padded), progress)
        else:
            parts = split_into_micro_batches(corpus, examples, self.micro_batches, self.shape)
            own = parts[self.processes.rank :: self.processes.count]
            self.step_fn([pack(corpus, part, padded) for part in own], progress)
        _, answer_start, end = corpus.spans[list(examples)].T
        state.tokens += int((end - answer_start - 1).sum())
        state.step += 1

    def _sync_ranks(self, signal: int) -> int:
        """Take the main rank's clock, and return the signal that any rank has received."""
        if self._started is None:  # the first step compiles and captures, so it is not timed
            self._started = time.perf_counter() - self.state.seconds
        ranks = self.processes.gather((time.perf_counter() - self._started, signal))
        self.state.seconds = ranks[0][0]
        return max(received for _, received in ranks)

    def _checkpoint_is_due(self) -> bool:
        interval = self.settings.checkpoint_seconds
        return interval is not None and self.state.seconds - self._saved_at >= interval

    def _read_losses(self) -> None:
        """Copy the last step's losses to the host, and stop the run if it has diverged."""
        self.state.losses = self.step_fn.losses.tolist()
        if not math.isfinite(loss := self.state.losses[0]):
            advice = "lower optimizer.lr"
            if self.model.dtype == torch.float16:
                advice += ", or set a wider model.dtype than float16"
            if self.best:
                advice += f"; {self.folder.head} is the best head before that"
            raise InputError(f"The loss is {loss} at step {self.state.step}, so {advice}.")

    def _log(self, should_validate: bool) -> dict[str, Any]:
        """On the main rank. Returns the best head's metrics."""
        metrics = self._validate_and_save_best() if should_validate else self.state.metrics()
        self.folder.logger.log(metrics)
        return self.folder.best

    def _validate_and_save_best(self) -> dict[str, Any]:
        model, depth = self.model, self.step_fn.objective.depth
        metrics = self.state.metrics() | validate(model, self.head, self.tree, self.held_out, depth)
        about = {"tree": self.tree.describe(), "hardware": describe(model.device)}
        record = metrics | about | {"run": self.state.run}
        self.folder.save_if_best(self.head, named_dtype(self.settings.save_dtype), record)
        return metrics

    def save_checkpoint(self) -> None:
        checkpoint = Checkpoint(
            self.state,
            self.run_settings,
            self.head.state_dict(),
            self.step_fn.optimizer_state(),
            resuming.rng_states(self.model.device, self.processes),
        )
        self.processes.on_main(lambda: self.folder.checkpoints.save(checkpoint, self.progress == 1))
        self._saved_at = self.state.seconds

    def _progress_bar(self) -> Any:
        hidden = not self.processes.is_main
        return tqdm(
            desc="Training", total=1.0, initial=self.progress, bar_format=BAR_FORMAT, disable=hidden
        )

    def _show_progress(self, bar: Any) -> None:
        status = f"step {self.state.step}, loss {self.state.losses[0]:.3f}"
        if self.best:
            status += f", {self.best['tokens_per_step']:.2f} tokens per step held out"
        bar.set_postfix_str(status, refresh=False)
        bar.update(self.progress - bar.n)


@torch.no_grad()
def initialize_head(model: BaseModel, head: Drafter, corpus: Corpus) -> None:
    """Move a new head to the model's device, and set its draft vocabulary and initial weights."""
    head.to(model.device)
    if head.token_ids is not None:
        head.token_ids.copy_(corpus.frequent_tokens(head.vocab_size, model.spec.vocab_size))
    head.attach(model)
    _, batch = next(rows_in_order(corpus, model.device))
    _, features = model.forward(batch.tokens, batch.positions, layers=head.layers)
    embeddings = model.embed(batch.tokens[0, batch.after(1)[0]])
    head.initialize(model, Sample(features[0, batch.starts[0]].float(), embeddings.float()))
