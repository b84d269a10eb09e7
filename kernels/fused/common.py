"""Type annotations and small helpers that the kernels share."""

from collections.abc import Iterable
from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

# An integer kernel argument. With the annotation `int`, Triton would truncate it to 32 bits, and
# would not specialize on a stride of 1, which it needs to vectorize loads.
Int: TypeAlias = tl.tensor
# A scalar or None. With the annotation `float`, None would fail at launch, and only on a GPU.
OptionalScalar: TypeAlias = tl.tensor
# A tuple or NamedTuple. Triton evaluates annotations, and accepts only its own types.
Struct: TypeAlias = tl.tuple
# A tensor descriptor for TMA, or None.
Descriptor: TypeAlias = tl.tensor


def next_pow2(size: int, minimum: int = 1) -> int:
    return max(triton.next_power_of_2(size), minimum)


def unit_stride(x: Tensor) -> Tensor:
    """x with a contiguous last axis, copied only if needed."""
    return x if x.stride(-1) == 1 else x.contiguous()


def require_in_place(op: str, name: str, fields: Iterable[Tensor]) -> None:
    """A contiguous copy would take the kernel's writes, and lose them."""
    if not all(field.is_contiguous() for field in fields):
        raise ValueError(f"{op} writes to the {name} in place, so it must be contiguous.")


def as_rows(x: Tensor) -> Tensor:
    """x as [rows, width], with a contiguous last axis and any row stride."""
    return unit_stride(x.reshape(-1, x.shape[-1]))


def compute_dtype(x: Tensor) -> torch.dtype:
    """The dtype of a matmul on x: autocast's if that is on, or else x's."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else x.dtype


def dot_precision(x: Tensor) -> str:
    """By default `tl.dot` would round fp32 inputs to tf32."""
    return "ieee" if x.dtype == torch.float32 else "tf32"


def needs_grad(*inputs: Tensor | None) -> bool:
    """If not, a launcher skips autograd, whose host overhead exceeds a kernel's run time."""
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)


@triton.jit
def sum_over_warps(x: tl.tensor) -> tl.tensor:
    """[4 or 8 warps, M, N] to [M, N], in one trip through shared memory; `tl.sum` makes two."""
    x = x.permute(1, 2, 0)
    if x.shape[2] == 8:
        even, odd = x.reshape(x.shape[0], x.shape[1], 4, 2).split()
        x = even + odd
    even, odd = x.reshape(x.shape[0], x.shape[1], 2, 2).split()
    even, odd = (even + odd).split()
    return even + odd
