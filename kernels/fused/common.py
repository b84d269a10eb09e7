"""What the kernels' launchers share."""

from functools import cache
from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

# A kernel's integer argument. Annotated as `int`, Triton would cut it to 32 bits, and would no
# longer notice a stride of 1, which is what lets it vectorise loads.
Int: TypeAlias = tl.tensor
# A number or None. Annotated as `float`, None would fail, and only at the launch on a GPU.
Maybe: TypeAlias = tl.tensor
# A tuple of arguments or of values. Triton evaluates annotations, and allows only its own names.
Bundle: TypeAlias = tl.tuple


def padded(size: int, least: int = 1) -> int:
    """The block that covers `size`: Triton's shapes are powers of two."""
    return max(triton.next_power_of_2(size), least)


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes of it that one program may take."""
    if device.type != "cuda":
        return 227 << 10
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["max_shared_mem"]


def unit_stride(x: Tensor) -> Tensor:
    """x with a dense last axis, copied only if it has none."""
    return x if x.stride(-1) == 1 else x.contiguous()


def as_rows(x: Tensor) -> Tensor:
    """x as [rows, width] with a dense last axis. Rows may lie any distance apart."""
    return unit_stride(x.reshape(-1, x.shape[-1]))


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype that a matrix product on x would take, under autocast or not."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def dot_precision(x: Tensor) -> str:
    """fp32 means fp32: left alone, Triton would round its products to tf32."""
    return "ieee" if x.dtype == torch.float32 else "tf32"


def needs_grad(*inputs: Tensor | None) -> bool:
    """When it is false, a launcher skips autograd, which costs more host time than a kernel."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


@triton.jit
def sum_of_lanes(x: tl.tensor) -> tl.tensor:
    """[4 or 8, M, N] to [M, N], in one trip through shared memory, where `tl.sum` makes two."""
    x = x.permute(1, 2, 0)
    if x.shape[2] == 8:
        low, high = x.reshape(x.shape[0], x.shape[1], 4, 2).split()
        x = low + high
    low, high = x.reshape(x.shape[0], x.shape[1], 2, 2).split()
    low, high = (low + high).split()
    return low + high
