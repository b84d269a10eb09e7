"""Timing work as a decoder runs it: on a GPU, as CUDA graph replays."""

import itertools
import statistics
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from drafthead.kernels.cuda_graphs import Work, capture, precompile

Row = dict[str, Any]


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        return cls(statistics.median(values), min(values), max(values))

    def times(self, factor: float) -> "Spread":
        return Spread(*(value * factor for value in self))


@torch.no_grad()
def milliseconds(work: Work, device: torch.device, repeats: int) -> Spread:
    """Timed after a warm-up. `work` must be capturable as a CUDA graph."""
    if device.type != "cuda":
        work()
        return Spread.of([_on_host(work) for _ in range(repeats)])
    precompile([work], device)
    replay, stream = capture(work, device), torch.cuda.current_stream(device)
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    replay()
    for event in events:  # the host stays a replay ahead, so launch overhead is not measured
        replay()
        event.record(stream)
    events[-1].synchronize()
    return Spread.of([a.elapsed_time(b) for a, b in itertools.pairwise(events)])


def _on_host(work: Work) -> float:
    started = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - started)


def bytes_per_millisecond(device: torch.device) -> float:
    """The memory's bandwidth, from a copy too large for any cache, counting both directions."""
    source = torch.ones(1 << (28 if device.type == "cuda" else 25), device=device)
    target = torch.empty_like(source)

    def copy() -> None:
        torch.add(source, 1, out=target)

    return 2 * source.nbytes / milliseconds(copy, device, 5).median
