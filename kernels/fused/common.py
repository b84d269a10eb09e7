"""What the kernels' launchers share."""

from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

# A kernel's integer argument. Annotated as `int`, Triton would cut it to 32 bits, and would no
# longer notice a stride of 1, which is what lets it vectorise loads.
Int: TypeAlias = tl.tensor


def padded(size: int, least: int = 1) -> int:
    """The block that covers `size`: Triton's shapes are powers of two."""
    return max(triton.next_power_of_2(size), least)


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
