"""A linear layer with the norm before it, and the activation and residual after it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.modes import FROZEN_WEIGHTS, INVARIANT
from drafthead.kernels.quantization import Quantized, Weight, round_rows
from drafthead.kernels.structs import Norm
from drafthead.kernels.twins.norm import rms_norm
from drafthead.kernels.twins.onednn import packed_linear
from drafthead.kernels.twins.swiglu import silu_mul

ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "gelu": F.gelu,
    "relu": F.relu,
    "silu": F.silu,
    "swiglu": silu_mul,  # which halves the width
}


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    norm: Norm | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    max_blocks: int | None = None,
) -> Tensor:
    """`activation(norm(x) @ weight.T + bias) + residual`. Only the kernel uses `max_blocks`."""
    # A dequantized weight lives for one call, so prepacking it would not pay.
    matmul = F.linear if isinstance(weight, Quantized) else dense_linear
    matrix = weight.dequantize(x.dtype) if isinstance(weight, Quantized) else weight

    def layer(rows: Tensor) -> Tensor:
        rows = rows if norm is None else rms_norm(rows, norm.weight, norm.eps)
        rows = round_rows(rows) if rounds_inputs(weight) else rows
        return ACTIVATIONS[activation](matmul(rows, matrix, bias))

    if INVARIANT:
        rows = [layer(row.clone()) for row in x.reshape(-1, 1, x.shape[-1])]
        y = torch.cat(rows).view(*x.shape[:-1], -1)
    else:
        y = layer(x)
    y = y if residual is None else y + residual
    return y if out is None else out.copy_(y)


def add_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, residual: Tensor
) -> tuple[Tensor, Tensor | None]:
    """`x @ weight.T + bias + residual`. The kernel may also return its `Norm.squares`."""
    return linear(x, weight, bias, residual=residual), None


def rounds_inputs(weight: Weight) -> bool:
    return isinstance(weight, Quantized) and weight.rounds_inputs


def dense_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, but half-precision inputs with fp32 weights are allowed, and give fp32."""
    if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
        x = x.to(weight.dtype)
    frozen = FROZEN_WEIGHTS and not torch.is_grad_enabled()
    packed = packed_linear(x, weight, bias) if frozen else None
    return F.linear(x, weight, bias) if packed is None else packed
