"""Warming up CUDA and Triton on background threads while a model loads."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from drafthead.kernels.ops import uses_triton
from drafthead.kernels.quantization import quantize
from drafthead.kernels.triton_support import is_known_triton

logger = logging.getLogger(__name__)
_warmed: set[torch.device] = set()


@contextmanager
def background_warmup(device: torch.device) -> Iterator[None]:
    """The threads are joined on exit, since their CUDA calls would abort a graph capture."""
    threads = []
    try:
        if device.type == "cuda" and device not in _warmed and uses_triton(device):
            _warmed.add(device)
            threads.append(_start_thread(_warm_up_torch, device))
            if is_known_triton():  # imports it on this thread, since the caller may import it too
                threads.append(_start_thread(_warm_up_triton, device))
        yield
    finally:
        for thread in threads:
            thread.join()


def _start_thread(
    warm_up: Callable[[torch.device], None], device: torch.device
) -> threading.Thread:
    def run() -> None:
        try:
            with torch.cuda.device(device):
                warm_up(device)
        except Exception:
            # No user code runs here and no result is kept. The first real launch repeats each of
            # these calls, and raises any failure on the caller's thread.
            logger.debug("The warm-up failed.", exc_info=True)

    thread = threading.Thread(target=run)
    thread.start()
    return thread


def _warm_up_torch(device: torch.device) -> None:
    """CUDA creates its context, and loads cuBLAS and each kernel module, lazily on first use."""
    x = torch.ones(64, 64, dtype=torch.bfloat16).to(device)
    x = torch.cat([x, x]).float()
    x = (x - x.mean(0)) * x
    quantize((x.T @ x).nan_to_num() + x[:64] @ x[0], "int8")


def _warm_up_triton(device: torch.device) -> None:
    """Triton hashes its own sources, loads its driver, and asks ptxas for its version."""
    from triton.compiler import make_backend
    from triton.runtime import cache, driver

    cache.triton_key()
    make_backend(driver.active.get_current_target()).hash()
