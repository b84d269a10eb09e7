"""Static batches with the CUDA graphs that run on them, and a pool of the recently used ones."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import SamplingMode
from drafthead.kernels.cuda_graphs import Graphs, Work, precompile
from drafthead.models.cache import KVCache

MAX_IDLE = 6  # batches
IDLE_MEMORY_SHARE = 1 / 16  # of a GPU's; a CPU has no graphs worth keeping a batch for
STEP = 0  # in place of the size of a prefill


class StaticBatch:
    """A batch at fixed addresses. It has a graph for each sampling mode and prefill size so far."""

    def __init__(self, runner: Runner, size: int, max_seq_len: int, max_stop_ids: int) -> None:
        self.runner, self.batch = runner, runner.new_batch(size, max_seq_len, max_stop_ids)
        self.key = runner.tree, size, max_seq_len, max_stop_ids
        self.nbytes = sum(c.nbytes for c in self.batch.caches if isinstance(c, KVCache))
        self.captured: dict[tuple[SamplingMode, int], Work] = {}
        self._graphs: Graphs | None = None

    def work(self, mode: SamplingMode, size: int = STEP) -> Work:
        """The step, or the last chunk of a prefill: its graph if it has one, or else eager."""
        if size == STEP:
            eager = partial(self.runner.step, self.batch, mode)
        else:
            eager = partial(self.runner.prefill_last_chunk, self.batch, mode, size)
        return self.captured.get((mode, size), eager)

    def capture(self, mode: SamplingMode, size: int) -> None:
        self._graphs = self._graphs or Graphs(self.runner.model.device)
        self.captured[mode, size] = self._graphs.capture(self.work(mode, size))


def capture_missing(wanted: Sequence[tuple[StaticBatch, int]], mode: SamplingMode) -> None:
    """Compile all their kernels in parallel, then capture. Those batches lose their sequences."""
    if missing := [
        (static, size) for static, size in wanted if (mode, size) not in static.captured
    ]:
        for static, _ in missing:
            static.batch.reset()
        device = missing[0][0].runner.model.device
        precompile([static.work(mode, size) for static, size in missing], device)
        for static, size in missing:
            static.capture(mode, size)


class GraphPool:
    def __init__(self, device: torch.device) -> None:
        self.idle: list[StaticBatch] = []  # the least recently used first
        self._idle_bytes = 0.0
        if device.type == "cuda":
            total = torch.cuda.get_device_properties(device).total_memory
            self._idle_bytes = total * IDLE_MEMORY_SHARE

    @contextmanager
    def borrow(
        self, runner: Runner, size: int, max_seq_len: int, max_stop_ids: int
    ) -> Iterator[StaticBatch]:
        """A batch of this shape. While a paused stream holds it, another call gets another."""
        key = runner.tree, size, max_seq_len, max_stop_ids
        static = next((static for static in reversed(self.idle) if static.key == key), None)
        if static:
            self.idle.remove(static)
        else:
            while len(self.idle) >= MAX_IDLE or sum(s.nbytes for s in self.idle) > self._idle_bytes:
                del self.idle[0]  # before the new one is allocated
            static = StaticBatch(runner, size, max_seq_len, max_stop_ids)
        try:
            yield static
        finally:
            self.idle = [*self.idle, static][-MAX_IDLE:]
