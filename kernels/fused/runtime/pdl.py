"""Device functions for programmatic dependent launch (PDL), which needs Hopper or later.

Under PDL a kernel starts while the previous one still runs. Until it calls `pdl_wait`, it may read
only weights, and must write nothing.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

CACHE_LINE_BYTES = tl.constexpr(128)


@triton.jit
def pdl_launch_dependents(PDL: tl.constexpr) -> None:
    """Allow the next kernel to start."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def pdl_wait(PDL: tl.constexpr) -> None:
    """Wait for the previous kernel's results, then allow the next kernel to start."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def pdl_sync(PDL: tl.constexpr) -> None:
    """Allow the next kernel to start at once, then wait. For a kernel with nothing to prefetch."""
    pdl_launch_dependents(PDL)
    pdl_wait(PDL)


@triton.jit
def prefetch_l2(pointers: tl.tensor, PDL: tl.constexpr) -> None:
    """Prefetch these cache lines. It is only a hint, so it is safe before `pdl_wait`."""
    if PDL:
        tl.inline_asm_elementwise(
            "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
        )
