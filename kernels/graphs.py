"""Capturing work as a CUDA graph, so that the host launches it in one call."""

import gc
from collections.abc import Callable
from functools import cache

import torch


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all captures, because cuBLAS keeps a workspace for every stream that it meets."""
    return torch.cuda.Stream(device)


def capture(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Run `work` once for real, which compiles its kernels, and return a way to run it again.

    `work` must read and write the same tensors every time. On a CPU it is simply called.
    """
    if device.type != "cuda":
        work()
        return work
    with torch.cuda.device(device):
        stream, graph = _side_stream(device), torch.cuda.CUDAGraph()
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
