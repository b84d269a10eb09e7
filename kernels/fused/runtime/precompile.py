"""Compiling a workload's kernels in parallel, by a dry run in which none of them is launched.

This uses Triton's private API, so a caller first checks `is_known_triton`.
"""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import triton
from torch.overrides import TorchFunctionMode
from triton.tools.tensor_descriptor import TensorDescriptor


class CompileQueue:
    """The distinct kernels that a dry run would have launched."""

    def __init__(self) -> None:
        self._kernels: dict[Hashable, Any] = {}

    def submit(
        self, kernel: Any, grid: Sequence[int], args: tuple[Any, ...], options: dict[str, Any]
    ) -> None:
        key = id(kernel), _specialization_key(args), _specialization_key(tuple(options.items()))
        if key not in self._kernels:  # every layer launches the same kernels
            self._kernels[key] = kernel.run(*args, grid=grid, warmup=True, **options)

    def results(self) -> set[Any]:
        """Triton returns a future for a kernel, unless it had compiled that one before."""
        return {k.result() if hasattr(k, "result") else k for k in self._kernels.values()}


active_queue: ContextVar[CompileQueue | None] = ContextVar("active_queue", default=None)


@contextmanager
def compile_only() -> Iterator[None]:
    """Inside, `launch` compiles its kernel on a thread pool and skips it: outputs are garbage."""
    queue, device, dry_run_done = CompileQueue(), torch.cuda.current_device(), threading.Event()

    def start_worker() -> None:
        # Let the dry run finish first, or its PyTorch calls would compete with the workers for the
        # GIL. The timeout is for a drafter's own kernel, whose launch blocks until it is compiled.
        dry_run_done.wait(timeout=1)
        torch.cuda.set_device(device)

    token = active_queue.set(queue)
    try:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16), initializer=start_worker) as pool:
            with triton.AsyncCompileMode(pool, ignore_errors=True), _ZeroFillEmpty():
                try:
                    yield
                finally:
                    dry_run_done.set()
                kernels = queue.results()  # here, since leaving the mode discards compile errors
            list(pool.map(_build_launcher, kernels))
    finally:
        active_queue.reset(token)


def _specialization_key(argument: Any) -> Hashable:
    """At least as fine as Triton's own: a tensor's dtype and alignment, and any other value."""
    if isinstance(argument, tuple):
        return tuple(map(_specialization_key, argument))
    if isinstance(argument, TensorDescriptor):
        return argument.base.dtype, tuple(argument.block_shape)
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16
    return argument


class _ZeroFillEmpty(TorchFunctionMode):
    """Zero-fills `torch.empty` and its kin: a skipped kernel's output may be used as an index."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        out = func(*args, **kwargs or {})
        return out.zero_() if "empty" in getattr(func, "__name__", "") else out


def _build_launcher(kernel: Any) -> None:
    """Compile the kernel's C launcher into Triton's disk cache, and discard the loaded module.

    All launchers have the same module name, so threads that load them concurrently can get each
    other's. The first launch loads it again, on the caller's thread.
    """
    if kernel.module is None:
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
