"""What the GPU offers to a kernel. Triton's interpreter gets an H100's limits."""

from functools import cache

import torch
import triton

HOPPER_SHARED_MEMORY = 227 << 10
NUM_SMS = 132  # of an H100 or H200, for which the tile sizes are tuned


def is_compiled() -> bool:
    """False in the interpreter, which cannot run inline PTX."""
    return not triton.knobs.runtime.interpret


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes of shared memory that one program may use."""
    if not is_compiled():
        return HOPPER_SHARED_MEMORY
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


@cache
def has_fp8(device: torch.device) -> bool:
    return not is_compiled() or torch.cuda.get_device_capability(device) >= (8, 9)


@cache
def has_wgmma(device: torch.device) -> bool:
    """Warp-group MMA, or its successor on sm100. sm120 has neither."""
    return not is_compiled() or 9 <= torch.cuda.get_device_capability(device)[0] < 12


@cache
def has_tma(device: torch.device) -> bool:
    """Later GPUs have it too, but only Hopper's has been timed."""
    return not is_compiled() or torch.cuda.get_device_capability(device)[0] == 9


@cache
def has_pdl(device_index: int) -> bool:
    return torch.cuda.get_device_capability(device_index) >= (9, 0)
