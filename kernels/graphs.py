"""Capturing work as a CUDA graph, so that the host launches it in one call."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Callable

import torch

# cuBLAS keeps a workspace for each stream, a graph points into it, and freeing a graph may free the
# workspace of the stream that captured it. So each live graph has a stream to itself.
_idle_streams: dict[torch.device, list[torch.cuda.Stream]] = defaultdict(list)


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Run `work` once for real, which compiles its kernels, and return a way to run it again.

    `work` must read and write the same tensors every time, and never wait for the GPU.
    """
    with torch.cuda.device(device):
        idle, graph = _idle_streams[device], torch.cuda.CUDAGraph()
        stream = idle.pop() if idle else torch.cuda.Stream()
        weakref.finalize(graph, idle.append, stream)
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()
        torch.cuda.current_stream().wait_stream(stream)
        collecting = gc.isenabled()
        gc.disable()  # freeing an older graph in the middle of a capture would abort it
        try:
            with torch.cuda.graph(graph, stream=stream):
                work()
        finally:
            if collecting:
                gc.enable()
    return graph.replay
