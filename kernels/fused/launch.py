"""Launching kernels so that they overlap, and compiling many of them at once.

On Hopper, a kernel may start while the one ahead still runs (programmatic dependent launch). Until
it calls `wait`, it reads nothing but weights, and writes nothing.
"""

import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch.overrides import TorchFunctionMode
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from drafthead.kernels.modes import FROZEN_WEIGHTS

LINE = tl.constexpr(128)  # bytes in a cache line
_rehearsed: ContextVar[dict[Hashable, Any] | None] = ContextVar("rehearsed", default=None)


@triton.jit
def let_next_start(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait(PDL: tl.constexpr) -> None:
    """Wait for the results of the kernel ahead. The next one may start now, if it has not."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def follow(PDL: tl.constexpr) -> None:
    """The first line of a kernel that has nothing to fetch beforehand."""
    let_next_start(PDL)
    wait(PDL)


@triton.jit
def prefetch(pointers: tl.tensor, PDL: tl.constexpr) -> None:
    """Ask the L2 cache for these lines. This is only a hint, so it may come before `wait`."""
    if PDL:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
        )


@cache
def _can_chain(device: int) -> bool:
    return torch.cuda.get_device_capability(device) >= (9, 0)


def launch(kernel: Any, grid: Sequence[int], *args: Any, **options: Any) -> None:
    """Run a kernel that takes `PDL` and calls `wait`."""
    on_gpu = isinstance(kernel, triton.JITFunction)
    chained = on_gpu and bool(FROZEN_WEIGHTS) and _can_chain(torch.cuda.current_device())
    options |= {"PDL": chained, "launch_pdl": chained}
    if on_gpu and (rehearsed := _rehearsed.get()) is not None:
        key = id(kernel), _outline(args), _outline(tuple(options.items()))
        if key not in rehearsed:  # every layer asks for the same kernels
            rehearsed[key] = kernel.run(*args, grid=grid, warmup=True, **options)
    else:
        kernel[grid](*args, **options)


def _outline(argument: Any) -> Hashable:
    """All of it that can decide which kernel is compiled."""
    if isinstance(argument, tuple):
        return tuple(map(_outline, argument))
    if isinstance(argument, torch.Tensor):
        return argument.dtype, argument.data_ptr() % 16
    return argument


class _ZeroedMemory(TorchFunctionMode):
    """What a skipped kernel leaves unwritten may be used as an index, so it must be a valid one."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        out = func(*args, **kwargs or {})
        return out.zero_() if "empty" in getattr(func, "__name__", "") else out


def _build_launcher(kernel: Any) -> None:
    """Into Triton's cache only: the kernel loads it at its first launch, on the caller's thread.

    All launchers are modules of one name, so threads that load them at once can get each other's.
    """
    if kernel.module is None:
        triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)


@contextmanager
def rehearsal() -> Iterator[None]:
    """Inside, kernels are not run but compiled, on all cores. Every result is meaningless."""
    kernels: dict[Hashable, Any] = {}
    device, token, passed = torch.cuda.current_device(), _rehearsed.set(kernels), threading.Event()

    def begin() -> None:
        # After the pass, or its PyTorch calls would queue for the GIL behind these threads. Not
        # without a limit, for a drafter's own kernel makes the pass wait until it is compiled.
        passed.wait(timeout=1)
        torch.cuda.set_device(device)

    try:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16), initializer=begin) as pool:
            with triton.AsyncCompileMode(pool, ignore_errors=True), _ZeroedMemory():
                try:
                    yield
                finally:
                    passed.set()
            compiled = {k.result() if hasattr(k, "result") else k for k in kernels.values()}
            list(pool.map(_build_launcher, compiled))
    finally:
        _rehearsed.reset(token)
