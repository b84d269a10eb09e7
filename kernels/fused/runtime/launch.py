"""Launching a kernel, with PDL where that is safe."""

from collections.abc import Sequence
from typing import Any

import torch
import triton

from drafthead.kernels.fused.runtime.hardware import has_pdl
from drafthead.kernels.fused.runtime.precompile import active_queue
from drafthead.kernels.modes import FROZEN_WEIGHTS

# Contract a multiply and an add into an FMA. From Triton 3.10 on, that is not the default.
COMPILE_OPTIONS = {"enable_fp_fusion": True}


def launch(kernel: Any, grid: Sequence[int], *args: Any, **options: Any) -> None:
    """`kernel[grid](...)`, for a kernel that takes `PDL` and calls `pdl_wait` or `pdl_sync`."""
    compiled = isinstance(kernel, triton.JITFunction)
    pdl = compiled and bool(FROZEN_WEIGHTS) and has_pdl(torch.cuda.current_device())
    options |= COMPILE_OPTIONS | {"PDL": pdl, "launch_pdl": pdl}
    if compiled and (queue := active_queue.get()) is not None:
        queue.submit(kernel, grid, args, options)
    else:
        kernel[grid](*args, **options)


def launch_plain(kernel: Any, grid: Sequence[int], *args: Any, **options: Any) -> None:
    """For a kernel of training, which takes no `PDL` and is never precompiled."""
    kernel[grid](*args, **options | COMPILE_OPTIONS)
