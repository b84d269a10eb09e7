"""One optimizer step, captured as a CUDA graph on a GPU."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from drafthead.data.packing import Packed
from drafthead.kernels.cuda_graphs import capture
from drafthead.models.distributed import ALONE, Processes
from drafthead.training.losses import Objective
from drafthead.training.optimizers import OptimizerSettings, make_optimizers


class Step:
    """The optimizers and their state. When `captured`, every row must have the same shape."""

    def __init__(self, objective: Objective, settings: OptimizerSettings, captured: bool) -> None:
        self.objective, self.settings, self.captured = objective, settings, captured
        self.device = objective.model.device
        self.rates = [torch.zeros((), device=self.device) for _ in range(2)]
        self.losses = torch.zeros(1 + objective.depth, device=self.device)  # all, then each depth
        self.optimizers = make_optimizers(objective.head, objective.depth, settings, self.rates)
        self._graph: tuple[Packed, Callable[[], None]] | None = None

    def optimizer_state(self) -> dict[str, Tensor]:
        """Named after their weights, as in `blocks.0.bias/exp_avg`."""
        return {f"{name}/{key}": state[key] for name, state in self._states() for key in state}

    def restore(self, optimizer_state: Mapping[str, Tensor]) -> None:
        """Before the first step. `load_state_dict` would cut the optimizers off from `rates`."""
        assert self._graph is None, "a captured step would go on using the state that it has"
        states = dict(self._states())
        for name, tensor in optimizer_state.items():
            weight, _, key = name.rpartition("/")
            states[weight][key] = tensor.to(self.device, copy=True)

    def _states(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        names = {weight: name for name, weight in self.objective.head.named_parameters()}
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                yield from ((names[weight], optimizer.state[weight]) for weight in group["params"])

    def _schedule(self, progress: float) -> None:
        for rate, value in zip(self.rates, self.settings.rates(progress), strict=True):
            rate.fill_(value)

    def _run(self, work: Callable[[Packed], None], row: Packed) -> None:
        if not self.captured:
            work(row.to(self.device))
        elif self._graph is None:
            static = row.to(self.device)
            self._graph = static, capture(lambda: work(static), self.device)
        else:
            static, replay = self._graph
            for target, source in zip(static, row, strict=True):
                target.copy_(source if source.is_cuda else source.pin_memory(), non_blocking=True)
            replay()

    def _descend(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.objective.parameters(), self.settings.clip)
        for optimizer in self.optimizers:
            optimizer.step()


class TrainStep(Step):
    """A step on one row. All of it is one graph."""

    def __call__(self, row: Packed, progress: float) -> None:
        self._schedule(progress)
        self._run(self._update, row)

    def _update(self, row: Packed) -> None:
        self.objective.zero_grad(set_to_none=True)
        loss, by_depth = self.objective(row)
        loss.backward()
        self._descend()
        self.losses.copy_(torch.cat([loss.detach()[None], by_depth]))


class SummedStep(Step):
    """The step that one long row would give, from its parts: any number in each process.

    Every part's losses are divided by the whole step's token counts, so their gradients simply add
    up. A part's forward and backward pass is the graph; the sum and the update are queued after it.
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
        self.totals = torch.zeros(objective.depth, dtype=torch.int64, device=self.device)
        # The gradients and losses are views of one tensor, which stays put and is sent at once.
        weights = [weight for weight in objective.parameters() if weight.requires_grad]
        sizes = [*(weight.numel() for weight in weights), len(self.losses)]
        self.sums = torch.zeros(sum(sizes), device=self.device)
        *gradients, self.losses = self.sums.split(sizes)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient.view_as(weight)

    def __call__(self, rows: Sequence[Packed], progress: float) -> None:
        self._schedule(progress)
        rows = [Packed(*map(self._send, row)) for row in rows]
        self.totals.zero_()
        for row in rows:
            self.totals += self.objective.count(row)
        self.processes.add_up(self.totals)
        self.sums.zero_()
        for row in rows:
            self._run(self._add, row)
        self.processes.add_up(self.sums)
        self._descend()

    def _send(self, field: Tensor) -> Tensor:
        pinned = field.pin_memory() if self.device.type == "cuda" else field
        return pinned.to(self.device, non_blocking=True, copy=True)

    def _add(self, row: Packed) -> None:
        loss, by_depth = self.objective(row, self.totals)
        loss.backward()
        self.losses.add_(torch.cat([loss.detach()[None], by_depth]))
