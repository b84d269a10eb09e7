"""Launching a kernel, with PDL where that is safe."""

from collections.abc import Sequence
from typing import Any

import torch
import triton

from drafthead.kernels.fused.runtime.hardware import has_pdl
from drafthead.kernels.fused.runtime.precompile import active_queue
from drafthead.kernels.modes import FROZEN_WEIGHTS


def launch(kernel: Any, grid: Sequence[int], *args: Any, **options: Any) -> None:
    """`kernel[grid](...)`, for a kernel that takes `PDL` and calls `pdl_wait` or `pdl_sync`."""
    compiled = isinstance(kernel, triton.JITFunction)
    pdl = compiled and bool(FROZEN_WEIGHTS) and has_pdl(torch.cuda.current_device())
    options |= {"PDL": pdl, "launch_pdl": pdl}
    if compiled and (queue := active_queue.get()) is not None:
        queue.submit(kernel, grid, args, options)
    else:
        kernel[grid](*args, **options)
