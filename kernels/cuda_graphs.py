"""Capturing work as a CUDA graph, so that the host launches it in one call."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch

from drafthead.kernels.ops import uses_triton
from drafthead.kernels.triton_support import is_known_triton

Work = Callable[[], None]

# cuBLAS keeps a workspace for each stream, a graph points into it, and freeing a graph may free the
# workspace of the stream that captured it. So graphs share a stream only if they die together.
_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


class Graphs:
    """Graphs that never run at the same time, and so share their scratch memory."""

    def __init__(self, device: torch.device) -> None:
        self.device, idle = device, _idle_streams[device]
        self._stream = idle.pop() if idle else torch.cuda.Stream(device)
        self._graphs: list[torch.cuda.CUDAGraph] = []
        weakref.finalize(self, idle.append, self._stream)

    def capture(self, work: Work) -> Work:
        """Run `work` once for real, which compiles its kernels, and return a way to run it again.

        `work` must read and write the same tensors every time, and never wait for the GPU.
        """
        with torch.cuda.device(self.device):
            graph, pool = torch.cuda.CUDAGraph(), self._graphs[0].pool() if self._graphs else None
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                work()
            torch.cuda.current_stream().wait_stream(self._stream)
            collecting = gc.isenabled()
            gc.disable()  # freeing an older graph in the middle of a capture would abort it
            try:
                with torch.cuda.graph(graph, pool, self._stream):
                    work()
            finally:
                if collecting:
                    gc.enable()
        self._graphs.append(graph)
        index = len(self._graphs) - 1
        return lambda: self._graphs[index].replay()


def capture(work: Work, device: torch.device) -> Work:
    return Graphs(device).capture(work)


def precompile(works: list[Work], device: torch.device) -> None:
    """Compile the kernels of all these in parallel. Overwrites their tensors with garbage."""
    if works and uses_triton(device) and is_known_triton():
        from drafthead.kernels.fused.runtime.precompile import compile_only

        with torch.cuda.device(device), compile_only():
            for work in works:
                work()
