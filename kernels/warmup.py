"""A GPU's one-time costs, paid on other threads while a model loads."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch

from drafthead.imports import importing
from drafthead.kernels.ops import uses_triton
from drafthead.kernels.quantization import quantize

_warmed: set[torch.device] = set()


@contextmanager
def warming(device: torch.device) -> Iterator[None]:
    """The threads end with the block, since their calls would abort the capture of a graph."""
    threads = []
    try:
        if device.type == "cuda" and device not in _warmed and uses_triton(device):
            _warmed.add(device)
            threads.append(_aside(_warm_torch, device))
            with importing():
                import triton  # noqa: F401
            threads.append(_aside(_warm_triton, device))
        yield
    finally:
        for thread in threads:
            thread.join()


def _aside(work: Callable[[torch.device], None], device: torch.device) -> threading.Thread:
    def run() -> None:
        with suppress(Exception), torch.cuda.device(device):  # a fault shows in the real work
            work(device)

    thread = threading.Thread(target=run)
    thread.start()
    return thread


def _warm_torch(device: torch.device) -> None:
    """CUDA makes its context, and loads cuBLAS and each family of kernels, at their first use."""
    x = torch.ones(64, 64, dtype=torch.bfloat16).to(device)
    x = torch.cat([x, x]).float()
    x = (x - x.mean(0)) * x
    quantize((x.T @ x).nan_to_num() + x[:64] @ x[0], "int8")


def _warm_triton(device: torch.device) -> None:
    """Triton hashes its own files, loads its driver, and asks its assembler for its version."""
    from triton.compiler import make_backend
    from triton.runtime import cache, driver

    cache.triton_key()
    make_backend(driver.active.get_current_target()).hash()
