"""One optimizer step, captured as a CUDA graph on a GPU."""

from collections.abc import Callable

import torch
from accelerate import Accelerator

from drafthead.data.packing import Packed
from drafthead.errors import InputError
from drafthead.kernels.graphs import capture
from drafthead.training.objective import Objective
from drafthead.training.optimizers import OptimizerSettings, make_optimizers


class TrainStep:
    """When `captured`, every row must have the same shape."""

    def __init__(self, objective: Objective, settings: OptimizerSettings, captured: bool) -> None:
        self.device, self.settings, self.captured = objective.model.device, settings, captured
        self.accelerator = Accelerator(device_placement=False, mixed_precision="no")
        if self.accelerator.num_processes > 1:
            raise InputError("Training runs in one process; launch it with --num_processes 1.")
        self.rates = [torch.zeros((), device=self.device) for _ in range(2)]
        self.losses = torch.zeros(1 + objective.depth, device=self.device)  # all, then each depth
        optimizers = make_optimizers(objective.head, objective.depth, settings, self.rates)
        self.objective, *self.optimizers = self.accelerator.prepare(objective, *optimizers)
        self._graph: tuple[Packed, Callable[[], None]] | None = None

    def __call__(self, row: Packed, progress: float) -> None:
        for rate, value in zip(self.rates, self.settings.rates(progress), strict=True):
            rate.fill_(value)
        if not self.captured:
            self._update(row.to(self.device))
        elif self._graph is None:
            static = row.to(self.device)
            self._graph = static, capture(lambda: self._update(static), self.device)
        else:
            static, replay = self._graph
            for target, source in zip(static, row, strict=True):
                target.copy_(source.pin_memory(), non_blocking=True)
            replay()

    def _update(self, row: Packed) -> None:
        self.objective.zero_grad(set_to_none=True)
        loss, by_depth = self.objective(row)
        self.accelerator.backward(loss)
        self.accelerator.clip_grad_norm_(self.objective.parameters(), self.settings.clip)
        for optimizer in self.optimizers:
            optimizer.step()
        self.losses.copy_(torch.cat([loss.detach()[None], by_depth]))
