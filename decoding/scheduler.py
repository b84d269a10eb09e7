"""Running requests through a batch: capture the step, repeat it, and refill the finished rows."""

from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from drafthead.decoding.prefill import Prefiller
from drafthead.decoding.runner import Batch, Request, Runner
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.trace import Tracer, Verified
from drafthead.kernels.cuda_graphs import Work, capture, precompile
from drafthead.models.hardware import clock


@dataclass(frozen=True)
class Answer:
    token_ids: list[int]
    runs: list[int]  # how many tokens each step gave; the prefill's one is not among them
    trees: Sequence[Verified] = ()  # each step's, if traced


@dataclass
class Timing:
    """Seconds of the latest run."""

    setup: float = 0.0  # allocating the cache, compiling kernels and capturing the graph
    prefill: float = 0.0
    decode: float = 0.0


class Scheduler:
    """Keeps the latest batch with its graph, and reuses it for runs of the same shape."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.device = runner, runner.model.device
        self.timing = Timing()
        self._ready: tuple[object, Batch, Work] | None = None
        self._prefiller = Prefiller(runner, Sampling())

    @torch.no_grad()
    def run(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        batch_size: int,
        on_step: Callable[[], object] = lambda: None,
        trace: bool = False,
    ) -> Iterator[tuple[int, Answer]]:
        """Yield each request's index and answer, in the order in which they finish."""
        self.timing = timing = Timing()
        if not requests:
            return
        started = clock(self.device)
        batch, step = self.prepare(requests, sampling, min(batch_size, len(requests)))
        timing.setup = clock(self.device) - started
        if tracer := Tracer(self.runner, batch, sampling) if trace else None:
            step = tracer.step
        waiting, rows = deque(range(len(requests))), len(batch.seeds)
        active: dict[int, int] = {}  # row -> request
        while waiting or active:
            started = clock(self.device)
            free = [row for row in range(rows) if row not in active][: len(waiting)]
            admitted = {row: waiting.popleft() for row in free}
            self._prefiller.admit(batch, {row: requests[i] for row, i in admitted.items()})
            active |= admitted
            prefilled = clock(self.device)
            # A prefill costs the same launches for one prompt as for many, so let a few gather.
            for _ in self._steps_until(batch, step, max(rows // 8, 1) if waiting else rows):
                on_step()
            timing.prefill += prefilled - started
            timing.decode += clock(self.device) - prefilled
            for row, answer in _finished(batch, list(active)):
                yield active.pop(row), replace(answer, trees=tracer.take(row)) if tracer else answer

    @torch.no_grad()
    def stream(
        self, request: Request, sampling: Sampling
    ) -> Generator[tuple[list[int], bool], None, None]:
        """Yield the tokens of each pass, the prefill's first, and whether they are the last."""
        batch, step = self.prepare([request], sampling, 1)
        # The stream borrows the batch, so a call made while it is paused prepares another.
        borrowed, self._ready = self._ready, None
        try:
            self._prefiller.admit(batch, {0: request})
            text, at, ahead = batch.text, len(request.prompt), self.device.type == "cuda"
            while True:
                window = text.tokens[0, at : at + self.runner.depth + 1]
                done, root, *tokens = torch.cat([text.done.long(), text.lengths, window]).tolist()
                if ahead and not done:  # a GPU takes the next step while the caller has this one
                    step()
                yield tokens[: root + 1 - at], bool(done)
                if done:
                    return
                if not ahead:
                    step()
                at = root + 1
        finally:
            self._ready = self._ready or borrowed

    def prepare(
        self, requests: Sequence[Request], sampling: Sampling, rows: int
    ) -> tuple[Batch, Work]:
        """A batch with room for these, all its rows finished, and its step."""
        slots = self.runner.slots_for(rows, max(len(r.prompt) + r.max_new_tokens for r in requests))
        if self._prefiller.sampling != sampling:
            self._prefiller = Prefiller(self.runner, sampling)
        prefills = self._prefiller.uncaptured(requests, rows)
        works = [work for _, work in prefills.values()]
        if self._ready is None or self._ready[0] != (rows, slots, sampling):
            self._ready = None  # frees the old cache first
            batch = self.runner.new_batch(rows, slots)
            step: Work = partial(self.runner.step, batch, sampling)
            if self.device.type == "cuda" and self.runner.model.can_capture_step:
                precompile([*works, step], self.device)
                step = capture(step, self.device)
            self._ready = (rows, slots, sampling), batch, step
        else:
            precompile(works, self.device)
        self._prefiller.capture(prefills)
        _, batch, step = self._ready
        batch.text.done.fill_(True)  # an interrupted run may have left rows unfinished
        return batch, step

    def _steps_until(self, batch: Batch, step: Work, finished: int) -> Iterator[None]:
        done = batch.text.done
        if self.device.type == "cpu":
            while done.sum() < finished:
                step()
                yield
            return
        # The host looks at the step before the one that is running, so the GPU never waits for it.
        # That costs one step too many, which leaves finished rows as they are. The flags travel on
        # a stream of their own, where they hold up no step.
        stream, aside = torch.cuda.current_stream(self.device), torch.cuda.Stream(self.device, -1)
        flags, before = done.cpu().pin_memory(), None
        view = flags.numpy()
        while np.count_nonzero(view) < finished:
            step()
            aside.wait_stream(stream)
            with torch.cuda.stream(aside):
                flags.copy_(done, non_blocking=True)
            if before is not None:
                before.synchronize()
            before = aside.record_event()
            yield


def _finished(batch: Batch, rows: list[int]) -> list[tuple[int, Answer]]:
    done = batch.text.done.tolist()
    rows = [row for row in rows if done[row]]
    at = torch.tensor(rows, dtype=torch.int64, device=batch.seeds.device)
    fields = (batch.text.tokens, batch.text.ends_step, batch.prompt_lengths, batch.text.lengths)
    answers = []
    for tokens, ends_step, start, last in zip(*(x[at].cpu().numpy() for x in fields), strict=True):
        new = slice(start, last + 1)
        answers.append(Answer(tokens[new].tolist(), np.diff(ends_step[new].nonzero()[0]).tolist()))
    return list(zip(rows, answers, strict=True))
