"""Quantization: symmetric, round-to-nearest."""

from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.errors import InputError

GROUP_SIZE = 64  # int4 weights that share a scale; int8 and fp8 have one scale for each row
QMAX = {"int8": 127, "int4": 7, "fp8": 448}
W8A8 = "w8a8"  # fp8 weights, whose inputs are rounded to fp8 too
MODEL_QUANTS = (*QMAX, W8A8)
LEAST_MAX = 1e-30  # so that a row of zeros has a scale


@dataclass(frozen=True)
class Quantized:
    """A matrix [outputs, inputs]. int4 packs two groups into the low and high nibbles."""

    kind: str
    values: Tensor
    scales: Tensor  # fp32 [outputs, groups]
    shape: tuple[int, int]
    rounds_inputs: bool = False  # see `round_rows`

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + self.scales.nbytes

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.values
        if self.kind == "int4":
            values = values.view(len(values), -1, GROUP_SIZE)
            values = torch.stack([values << 4 >> 4, values >> 4], dim=2)
        groups = values.float().view(*self.scales.shape, -1) * self.scales[..., None]
        return groups.flatten(1)[:, : self.shape[1]].to(dtype)


Weight: TypeAlias = Tensor | Quantized


def quantize(weight: Tensor, kind: str) -> Quantized:
    """A matrix [outputs, inputs] as `int8`, `int4` or `fp8`, for `linear`."""
    if not isinstance(kind, str) or kind not in QMAX:
        raise InputError(f"The quantization must be int8, int4 or fp8, not {kind!r}.")
    is_matrix = isinstance(weight, Tensor) and weight.ndim == 2 and weight.numel() > 0
    if not (is_matrix and weight.is_floating_point()):
        raise InputError("quantize takes a floating-point matrix that is not empty.")
    (outputs, inputs), weight32 = weight.shape, weight.detach().float().contiguous()
    groups = weight32[:, None]
    if kind == "int4":
        groups = F.pad(weight32, (0, -inputs % (2 * GROUP_SIZE))).view(outputs, -1, GROUP_SIZE)
    scales = groups.abs().amax(-1).clamp(min=LEAST_MAX) / QMAX[kind]
    if not scales.isfinite().all():
        raise InputError("A matrix with NaN or infinite values cannot be quantized.")
    values = (groups / scales[..., None]).flatten(1).clamp(-QMAX[kind], QMAX[kind])
    values = values.to(torch.float8_e4m3fn) if kind == "fp8" else values.round().to(torch.int8)
    if kind == "int4":
        low, high = values.view(outputs, -1, 2, GROUP_SIZE).unbind(2)
        values = (low & 15 | high << 4).flatten(1)
    return Quantized(kind, values, scales, (outputs, inputs))


def quantize_layer(weight: Tensor, quant: str) -> Quantized:
    """For one of `MODEL_QUANTS`."""
    if quant == W8A8:
        return replace(quantize(weight, "fp8"), rounds_inputs=True)
    return quantize(weight, quant)


def round_rows(x: Tensor) -> Tensor:
    """To the nearest fp8 values, with a scale for each row. It has no gradient."""
    rows = x.detach().float()
    scales = rows.abs().amax(-1, keepdim=True).clamp(min=LEAST_MAX) / QMAX["fp8"]
    return ((rows / scales).to(torch.float8_e4m3fn).float() * scales).to(x.dtype)
