"""Bringing prompts into a batch. On a GPU a short one is a captured graph, as a step is."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch

from drafthead.decoding.runner import Batch, Request, Runner
from drafthead.decoding.sampling import Sampling
from drafthead.kernels.cuda_graphs import Graphs, Work

PASS_TOKENS = 1 << 16  # padded tokens in one pass
CAPTURED_LENGTHS = (64, 128, 192, 256, 384, 512, 768, 1024)
MOST_ALONE = 32  # for more prompts, one uncaptured pass over them all takes less than a graph each


class Prefiller:
    def __init__(self, runner: Runner, sampling: Sampling) -> None:
        self.runner, self.sampling, self.device = runner, sampling, runner.model.device
        captures = self.device.type == "cuda" and runner.model.can_capture_prefill
        self._graphs = Graphs(self.device) if captures else None
        self._captured: dict[int, tuple[Batch, Work]] = {}

    def _padded(self, request: Request) -> int | None:
        """The length of the graph that would read this prompt."""
        context = self.runner.model.context_length
        fitting = (min(n, context) for n in CAPTURED_LENGTHS if n >= len(request.prompt))
        return next(fitting, None) if self._graphs else None

    def _alone(self, count: int, captured: bool) -> bool:
        """Read alone, a prompt fits a graph, and its cache does not depend on the others."""
        return self.runner.invariant or (captured and count <= MOST_ALONE)

    def uncaptured(self, requests: Iterable[Request], rows: int) -> dict[int, tuple[Batch, Work]]:
        """The passes, by length, that a batch of `rows` will want for these and has no graph of."""
        samples = {self._padded(r): r for r in requests} if self._alone(rows, captured=True) else {}
        passes: dict[int, tuple[Batch, Work]] = {}
        for length, request in samples.items():
            if length and length not in self._captured:
                small = self.runner.new_batch(1, length + 1)
                self.runner.fill(small, [request])
                passes[length] = small, partial(self.runner.read, small, self.sampling)
        return passes

    def capture(self, passes: Mapping[int, tuple[Batch, Work]]) -> None:
        for length, (small, work) in passes.items():
            assert self._graphs is not None
            self._captured[length] = small, self._graphs.capture(work)

    def admit(self, batch: Batch, requests: Mapping[int, Request]) -> None:
        """Read the prompts, each into its row, and choose the first token of each answer."""
        for rows in self._groups(requests):
            group = [requests[row] for row in rows]
            if len(rows) == 1 and (captured := self._captured.get(self._padded(group[0]) or 0)):
                small, read = captured
                self.runner.fill(small, group)
                read()
            else:
                small = self.runner.prefill(group, self.sampling)
            batch.load(torch.tensor(rows).to(self.device, non_blocking=True), small)

    def _groups(self, requests: Mapping[int, Request]) -> Iterator[list[int]]:
        """Prompts of like length go together, so that little of a pass is padding."""
        rows = sorted(requests, key=lambda row: -len(requests[row].prompt))
        alone = self._alone(len(rows), bool(self._captured))
        while rows:
            longest = len(requests[rows[0]].prompt)
            group = rows[: 1 if alone else max(PASS_TOKENS // longest, 1)]
            if self.device.type == "cpu":  # where padding costs more than another pass
                group = [row for row in group if len(requests[row].prompt) >= 0.8 * longest]
            yield group
            rows = rows[len(group) :]
