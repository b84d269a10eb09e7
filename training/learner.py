"""One process's part in a run: from a step's examples to its rows, and the step that suits them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack, row_shape
from drafthead.drafters.base import Drafter
from drafthead.errors import require_count, require_flag, require_number
from drafthead.models.base import BaseModel
from drafthead.models.distributed import Processes
from drafthead.models.hardware import named_dtype
from drafthead.models.loading.weights import check_shapes
from drafthead.training.batches import deal, with_margin
from drafthead.training.checkpoints import Checkpoint
from drafthead.training.losses import LossSettings, Objective
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.resuming import restore_random
from drafthead.training.train_step import SummedStep, TrainStep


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
    accumulate: int = 1
    checkpoint_seconds: float | None = None

    def __post_init__(self) -> None:
        for name in ("max_steps", "batch_tokens", "held_out", "checks"):
            require_count(f"train.{name}", getattr(self, name))
        require_count("train.accumulate", self.accumulate, most=65536)
        if self.max_seconds is not None:
            require_number("train.max_seconds", self.max_seconds)
        if self.checkpoint_seconds is not None:
            require_number("train.checkpoint_seconds", self.checkpoint_seconds, zero=True)
        require_flag("train.capture", self.capture)
        named_dtype(self.save_dtype)

    def progress(self, steps: int, seconds: float) -> float:
        """From 0 to 1, by whichever limit is nearer."""
        timed = seconds / self.max_seconds if self.max_seconds else 0
        return min(max(steps / self.max_steps, timed), 1)


class Learner:
    """Starts from the checkpoint if there is one, and otherwise from the main process's head."""

    def __init__(
        self,
        model: BaseModel,
        head: Drafter,
        corpus: Corpus,
        settings: TrainSettings,
        loss: LossSettings,
        optimizer: OptimizerSettings,
        processes: Processes,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.corpus, self.processes = corpus, processes
        if checkpoint is not None:
            shapes = {name: tensor.shape for name, tensor in head.state_dict().items()}
            check_shapes(checkpoint.head, shapes, "The checkpoint")
            head.load_state_dict(checkpoint.head)
        elif processes.count > 1:  # two devices may round the starting weights differently
            state = processes.on_main(lambda: {n: t.cpu() for n, t in head.state_dict().items()})
            head.load_state_dict(state)
        head.to(model.device).attach(model)

        objective = Objective(model, head.train(), loss)
        captured = settings.capture and model.device.type == "cuda" and model.can_capture_prefill
        self.rows = settings.accumulate * processes.count
        self.shape = row_shape(corpus, settings.batch_tokens)
        self.step: TrainStep | SummedStep
        if self.rows == 1:
            self.step = TrainStep(objective, optimizer, captured)
        else:
            self.step = SummedStep(objective, optimizer, captured, processes)
            self.shape = with_margin(self.shape)

        if not processes.is_main:  # or dropout would drop the same units in every process
            torch.manual_seed(torch.initial_seed() + processes.rank)
        if checkpoint is not None:
            self.step.restore(checkpoint.optimizer)
            restore_random(checkpoint.random, model.device, processes.rank)

    def learn(self, examples: Sequence[int], progress: float) -> int:
        """Take one step, and return the tokens that all processes together learned from."""
        padded = self.shape if self.step.captured else None
        if isinstance(self.step, TrainStep):
            self.step(pack(self.corpus, examples, padded), progress)
        else:
            rows = deal(self.corpus, examples, self.rows, self.shape)
            own = rows[self.processes.rank :: self.processes.count]
            self.step([pack(self.corpus, row, padded) for row in own], progress)
        _, answer, end = self.corpus.spans[list(examples)].T
        return int((end - answer - 1).sum())
