"""One optimizer step, captured as a CUDA graph on a GPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from drafthead.data.packing import Packed
from drafthead.kernels.cuda_graphs import capture
from drafthead.models.distributed import ALONE, Processes
from drafthead.training.objective import Objective
from drafthead.training.optimizers import (
    OptimizerSettings,
    flatten_state,
    load_flattened_state,
    make_optimizers,
)


class _OptimizerStep:
    """The optimizers and the graph. When `captured`, every batch must have the same shape."""

    def __init__(self, objective: Objective, settings: OptimizerSettings, captured: bool) -> None:
        self.objective, self.settings, self.captured = objective, settings, captured
        self.device = objective.model.device
        self.lrs = [torch.zeros((), device=self.device) for _ in range(2)]  # Muon's and AdamW's
        self.losses = torch.zeros(1 + objective.depth, device=self.device)  # total, then by depth
        self.optimizers = make_optimizers(objective.head, objective.depth, settings, self.lrs)
        self._graph: tuple[Packed, Callable[[], None]] | None = None  # static inputs, and replay
        if captured:
            self._replayed = torch.cuda.Event()

    def optimizer_state(self) -> dict[str, Tensor]:
        """Keyed by parameter name, as in `blocks.0.bias/exp_avg`, for a built-in optimizer."""
        if self.settings._target_:
            return flatten_state(self.optimizers[0])
        return {f"{name}/{key}": state[key] for name, state in self._states() for key in state}

    def load_optimizer_state(self, stored: Mapping[str, Tensor]) -> None:
        """Call before the first step. `load_state_dict` would replace the shared `lrs` tensors."""
        assert self._graph is None, "a captured step would go on using its old state"
        if self.settings._target_:
            load_flattened_state(self.optimizers[0], stored)
            return
        states = dict(self._states())
        for name, tensor in stored.items():
            weight, _, key = name.rpartition("/")
            states[weight][key] = tensor.to(self.device, copy=True)

    def _states(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        names = {weight: name for name, weight in self.objective.head.named_parameters()}
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                yield from ((names[weight], optimizer.state[weight]) for weight in group["params"])

    def _set_progress(self, progress: float) -> None:
        rates = self.settings.learning_rates(progress)
        for lr, value in zip(self.lrs, rates, strict=True):
            lr.fill_(value)
        if self.settings._target_:  # it is not captured, and may not take a tensor
            for group in self.optimizers[0].param_groups:
                group["lr"] = rates[0]
        if self.objective.settings._target_:  # no `kind` reads it
            self.objective.loss.progress.fill_(progress)

    def _run_or_replay(self, work: Callable[[Packed], None], batch: Packed) -> None:
        if not self.captured:
            work(batch.to(self.device))
        elif self._graph is None:
            static = batch.to(self.device)
            self._graph = static, capture(lambda: work(static), self.device)
        else:
            static, replay = self._graph
            for target, source in zip(static, batch, strict=True):
                target.copy_(source if source.is_cuda else source.pin_memory(), non_blocking=True)
            # Then a GPU fault in the last replay is raised here. The next launch could segfault.
            self._replayed.synchronize()
            replay()
            self._replayed.record(torch.cuda.current_stream(self.device))

    def _clip_and_step(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.objective.parameters(), self.settings.clip)
        for optimizer in self.optimizers:
            optimizer.step()


class TrainStep(_OptimizerStep):
    """Forward, backward and the update on one packed batch, all in one graph."""

    def __call__(self, batch: Packed, progress: float) -> None:
        self._set_progress(progress)
        self._run_or_replay(self._step, self.objective.sample_anchors(batch))

    def _step(self, batch: Packed) -> None:
        self.objective.zero_grad(set_to_none=True)
        loss, by_depth = self.objective(batch)
        loss.backward()
        self._clip_and_step()
        self.losses.copy_(torch.cat([loss.detach()[None], by_depth]))


class AccumulatingStep(_OptimizerStep):
    """Gradient accumulation over any number of micro-batches on each rank.

    Each micro-batch's loss is divided by the whole step's token counts, so the gradients add up to
    those of one large batch. The graph holds one forward and backward pass; the all-reduce and the
    update run outside it, so the optimizer need not be capturable.
    """

    def __init__(
        self,
        objective: Objective,
        settings: OptimizerSettings,
        captured: bool,
        processes: Processes = ALONE,
    ) -> None:
        super().__init__(objective, settings, captured)
        self.processes = processes
        self.token_counts = torch.zeros(objective.depth, dtype=torch.int64, device=self.device)
        # Gradients and losses are views of one flat buffer: a static address, and one all-reduce.
        weights = [weight for weight in objective.parameters() if weight.requires_grad]
        sizes = [*(weight.numel() for weight in weights), len(self.losses)]
        self.flat_grads = torch.zeros(sum(sizes), device=self.device)
        *gradients, self.losses = self.flat_grads.split(sizes)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.view_as(weight)

    def __call__(self, micro_batches: Sequence[Packed], progress: float) -> None:
        self._set_progress(progress)
        sampled = map(self.objective.sample_anchors, micro_batches)
        micro_batches = [Packed(*map(self._to_device, batch)) for batch in sampled]
        self.token_counts.zero_()
        for batch in micro_batches:
            self.token_counts += self.objective.count_tokens(batch)
        self.processes.all_reduce(self.token_counts)
        self.flat_grads.zero_()
        for batch in micro_batches:
            self._run_or_replay(self._accumulate, batch)
        self.processes.all_reduce(self.flat_grads)
        self._clip_and_step()

    def _to_device(self, tensor: Tensor) -> Tensor:
        pinned = tensor.pin_memory() if self.device.type == "cuda" else tensor
        return pinned.to(self.device, non_blocking=True, copy=True)

    def _accumulate(self, batch: Packed) -> None:
        loss, by_depth = self.objective(batch, self.token_counts)
        loss.backward()
        self.losses.add_(torch.cat([loss.detach()[None], by_depth]))
