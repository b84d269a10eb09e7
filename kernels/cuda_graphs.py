"""Capturing work as a CUDA graph, so that the host launches it in one call."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from drafthead.kernels.ops import uses_triton
from drafthead.kernels.triton_support import is_known_triton
from drafthead.memory import gc_paused

Work = Callable[[], None]
NEEDED_BUILD = "torch 2.13 or later for CUDA 13, and its native allocator"  # for conditional nodes


@dataclass
class _CaptureStream:
    """A stream, which keeps alive every graph that was captured on it.

    cuBLAS has a workspace for each stream, a graph points into it, and freeing a graph may free the
    workspace of the stream that captured it. So graphs that share a stream must be freed together.
    """

    stream: torch.cuda.Stream
    graphs: list[torch.cuda.CUDAGraph] = field(default_factory=list)


_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)
_busy_streams = weakref.WeakValueDictionary[torch.cuda.Stream, _CaptureStream]()


def _claim_stream(device: torch.device) -> _CaptureStream:
    """One that no live graph uses, until PyTorch's pool of 32 streams wraps around."""
    idle = _idle_streams[device]
    stream = idle.pop() if idle else torch.cuda.Stream(device)
    if (claimed := _busy_streams.get(stream)) is None:
        claimed = _busy_streams[stream] = _CaptureStream(stream)
        weakref.finalize(claimed, idle.append, stream)
    return claimed


class Graphs:
    """Graphs that never run at the same time, and so share a memory pool."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._claimed = device, _claim_stream(device)
        self._pool: Any = None  # the first graph's

    def capture(self, work: Work) -> Work:
        """Run `work` once for real, which compiles its kernels, and return a way to run it again.

        `work` must read and write the same tensors every time, and never wait for the GPU.
        """
        graph, stream, graphs = torch.cuda.CUDAGraph(), self._claimed.stream, self._claimed.graphs
        with torch.cuda.device(self.device):
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                work()
            torch.cuda.current_stream().wait_stream(stream)
            # Freeing an older graph in the middle of a capture would abort it.
            with gc_paused(), torch.cuda.graph(graph, self._pool, stream):
                work()
        self._pool, index = graph.pool(), len(graphs)
        graphs.append(graph)
        return lambda: self._claimed.graphs[index].replay()


def capture(work: Work, device: torch.device) -> Work:
    return Graphs(device).capture(work)


def has_conditional_nodes(device: torch.device) -> bool:
    """A driver for CUDA 12 may be too old to run them.

    PyTorch 2.12 has them too, but takes each body's stream from its pool of 32, and fails when that
    wraps around to the graph's own (pytorch/pytorch#185836).
    """
    if device.type != "cuda" or torch.__version__ < "2.13":
        return False
    is_recent = int((torch.version.cuda or "0").split(".")[0]) >= 13
    return is_recent and torch.cuda.get_allocator_backend() == "native"


@contextmanager
def needed_if_any(flags: torch.Tensor) -> Iterator[bool]:
    """For a body that changes no result unless one of the `flags` is true. Yields whether to run.

    A GPU is never waited for. There the body always runs, or becomes a conditional node of the
    graph that is being captured, which a replay can skip.
    """
    if flags.is_cpu:
        yield bool(flags.any())
    elif has_conditional_nodes(flags.device) and torch.cuda.is_current_stream_capturing():
        graph: Any = torch.cuda.CUDAGraph.get_currently_capturing_graph()
        graph.begin_capture_to_if_node(flags[0] if len(flags) == 1 else flags.any())
        try:
            yield True
        finally:
            graph.end_capture_to_conditional_node()
    else:
        yield True


def precompile(works: list[Work], device: torch.device) -> None:
    """Compile the kernels of all these in parallel. Overwrites their tensors with garbage."""
    if works and uses_triton(device) and is_known_triton():
        from drafthead.kernels.fused.runtime.precompile import compile_only

        with torch.cuda.device(device), compile_only():
            for work in works:
                work()
