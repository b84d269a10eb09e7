"""`drafthead.linear`: the public form of the linear op, which validates its arguments."""

import torch
from torch import Tensor

from drafthead.errors import InputError, require_count
from drafthead.kernels import ops
from drafthead.kernels.quantization import Quantized, Weight

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def linear(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    max_blocks: int | None = None,
) -> Tensor:
    """`activation(x @ weight.T + bias) + residual`, for x [..., inputs].

    The weight [outputs, inputs] has x's dtype, comes from `quantize`, or is fp32, which makes the
    result fp32 too. The activation is None, "gelu", "relu" or "silu". With `max_blocks`, the
    kernel is persistent, and launches at most that many thread blocks.
    """
    if activation not in (None, "gelu", "relu", "silu"):
        raise InputError(f"The activation must be None, gelu, relu or silu, not {activation!r}.")
    if max_blocks is not None:
        require_count("max_blocks", max_blocks)
    dtype = _result_dtype(x, weight)
    shape = (*x.shape[:-1], weight.shape[0])
    _check_tensor("bias", bias, shape[-1:], x.device, {dtype, x.dtype})
    _check_tensor("residual", residual, shape, x.device, {dtype, x.dtype})
    _check_tensor("out", out, shape, x.device, {dtype})
    inputs = [t for t in (x, weight, bias, residual) if isinstance(t, Tensor)]
    if out is not None and torch.is_grad_enabled() and any(t.requires_grad for t in [*inputs, out]):
        raise InputError("out= cannot be used where a gradient is needed.")

    # If `out` aliases an input, one thread block would overwrite what another has yet to read.
    in_place = out is not None and residual is not None and residual.is_set_to(out)
    reads = [t for t in (x, weight, bias, None if in_place else residual) if isinstance(t, Tensor)]
    aliased = out is not None and any(_storage(t) == _storage(out) for t in reads)
    with torch.autocast(x.device.type, enabled=False):
        result = ops.linear(
            x,
            weight,
            None if bias is None else bias.to(dtype),
            activation=activation,
            residual=residual,
            out=None if aliased else out,
            max_blocks=max_blocks,
        )
    return out.copy_(result) if out is not None and aliased else result


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _result_dtype(x: Tensor, weight: Weight) -> torch.dtype:
    if not isinstance(x, Tensor) or x.ndim == 0 or x.dtype not in FLOATS:
        raise InputError("x must be a float32, float16 or bfloat16 tensor with at least one axis.")
    if not isinstance(weight, Tensor | Quantized) or len(weight.shape) != 2 or 0 in weight.shape:
        raise InputError("The weight must be a matrix that is not empty, or a result of quantize.")
    if weight.shape[1] != x.shape[-1]:
        raise InputError(f"The weight takes {weight.shape[1]} inputs, but x has {x.shape[-1]}.")
    if weight.device != x.device:
        raise InputError(f"The weight is on {weight.device}, but x is on {x.device}.")
    if isinstance(weight, Quantized):
        return x.dtype
    if weight.dtype not in (x.dtype, torch.float32):
        raise InputError(f"The weight must have x's dtype or float32, not {weight.dtype}.")
    return weight.dtype


def _check_tensor(
    name: str,
    given: Tensor | None,
    shape: tuple[int, ...],
    device: torch.device,
    dtypes: set[torch.dtype],
) -> None:
    if given is None:
        return
    if not isinstance(given, Tensor) or given.shape != shape:
        found = list(given.shape) if isinstance(given, Tensor) else type(given).__name__
        raise InputError(f"{name} must be a tensor of the shape {list(shape)}, not {found}.")
    if given.device != device or given.dtype not in dtypes:
        wanted = " or ".join(sorted(map(str, dtypes)))
        raise InputError(
            f"{name} must be {wanted} on {device}, not {given.dtype} on {given.device}."
        )
