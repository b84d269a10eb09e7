"""From a checkpoint's tensors to a native model's: cast, joined, folded and quantized."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from drafthead.kernels.quantization import Weight, quantize_layer
from drafthead.kernels.twins.norm import fold_gain
from drafthead.models.native.linear import InputLinear, LayerNorm, OutputLinear, RMSNorm
from drafthead.models.native.rope import Rope, rope_from_config

if TYPE_CHECKING:
    from drafthead.models.native.families import Family


@dataclass(frozen=True)
class Loader:
    """A method that takes an `index` takes names relative to that layer, without `.weight`."""

    name: str  # of the model
    family: "Family"
    config: Any
    tensors: Mapping[str, Tensor]
    dtype: torch.dtype
    device: torch.device
    quant: str | None

    @cached_property
    def rope(self) -> Rope:
        return rope_from_config(self.config, self.device)

    @cached_property
    def no_rope(self) -> Rope:
        """Rotates by 0, so that a layer without RoPE runs the same fused kernel."""
        return Rope(torch.zeros_like(self.rope.frequencies))

    def tensor(self, key: str) -> Tensor:
        """A copy, so that the model does not depend on the mapped file."""
        return self.tensors[key].to(self.device, self.dtype, copy=True)

    def path(self, index: int, name: str) -> str:
        return f"{self.family.layers}.{index}.{name}"

    def fp32(self, key: str) -> Tensor:
        return self.tensors[key].to(self.device, torch.float32, copy=True)

    def gain(self, path: str) -> Tensor:
        """Of a norm. Half precision would round a small weight away when 1 is added to it."""
        key = f"{path}.weight"
        return self.fp32(key) + 1 if self.family.zero_centred else self.tensor(key)

    def norm(self, path: str) -> RMSNorm | LayerNorm:
        gain, eps = self.gain(path), self.config.rms_norm_eps
        if self.family.layer_norm:
            return LayerNorm(gain, self.tensor(f"{path}.bias"), eps)
        return RMSNorm(gain, eps)

    def joined(self, index: int, names: Sequence[str]) -> tuple[Tensor, Tensor | None]:
        """The weight [out, in] and the bias of linear layers that share their input."""
        paths = [self.path(index, name) for name in names]
        weights = [self.tensor(f"{path}.weight") for path in paths]
        weight = torch.cat([each.T for each in weights] if self.family.conv1d else weights)
        if f"{paths[0]}.bias" not in self.tensors:
            return weight, None
        return weight, torch.cat([self.tensor(f"{path}.bias") for path in paths])

    def input_linear(
        self, index: int, norm_name: str, weight: Tensor, bias: Tensor | None
    ) -> InputLinear:
        """An RMSNorm's gain is folded into the weight.

        int4 has too few levels for that, and its kernel applies the norm in a separate launch.
        """
        norm = self.norm(self.path(index, norm_name))
        if isinstance(norm, RMSNorm) and norm.gain is not None and self.quant != "int4":
            weight, norm = fold_gain(weight, norm.gain), RMSNorm(None, norm.eps)
        return InputLinear(*self._stored(weight, bias), norm)

    def output_linear(self, weight: Tensor, bias: Tensor | None) -> OutputLinear:
        return OutputLinear(*self._stored(weight, bias), sums_squares=not self.family.layer_norm)

    def _stored(self, weight: Tensor, bias: Tensor | None) -> tuple[Weight, Tensor | None]:
        weight = weight.to(self.dtype).contiguous()
        bias = None if bias is None else bias.to(self.dtype)
        return quantize_layer(weight, self.quant) if self.quant else weight, bias
