"""A linear layer with the norm before it, and the activation and residual after it."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.modes import FROZEN_WEIGHTS, INVARIANT
from drafthead.kernels.quantization import Quantized, Weight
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
    """`activation(norm(x) @ weight.T + bias) + residual`; `max_blocks` concerns only a kernel."""
    # Unpacked weights last for one call, so there is no use in a packed copy of them.
    multiply = F.linear if isinstance(weight, Quantized) else product
    matrix = weight.dequantize(x.dtype) if isinstance(weight, Quantized) else weight

    def layer(rows: Tensor) -> Tensor:
        rows = rows if norm is None else rms_norm(rows, norm.weight, norm.eps)
        return ACTIVATIONS[activation](multiply(rows, matrix, bias))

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
    """`x @ weight.T + bias + residual`, and from a kernel its `Norm.squares`, where they help."""
    return linear(x, weight, bias, residual=residual), None


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, which also takes half inputs with fp32 weights, and gives fp32 for them."""
    if x.dtype != weight.dtype and not torch.is_autocast_enabled(x.device.type):
        x = x.to(weight.dtype)
    packed = (
        packed_linear(x, weight, bias) if FROZEN_WEIGHTS and not torch.is_grad_enabled() else None
    )
    return F.linear(x, weight, bias) if packed is None else packed
