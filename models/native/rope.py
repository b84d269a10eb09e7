"""Rotary position embeddings: the frequencies that a config asks for, and their angles."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError, require_number
from drafthead.kernels import ops
from drafthead.kernels.structs import Norm
from drafthead.kernels.twins import rope

# "dynamic" departs from "default" only past the context length, where decoding stops.
SCALED = ("linear", "llama3", "yarn")
UNSCALED = ("default", "dynamic")


@dataclass(frozen=True, eq=False)
class Rope:
    frequencies: Tensor  # [D/2], fp32
    gain: float = 1.0  # YaRN's factor on queries and keys
    theta: float | None = None  # if RoPE is unscaled, so that a kernel can compute the frequencies

    def apply(self, x: Tensor, positions: Tensor, norm: Norm | None) -> Tensor:
        """x [B, N, heads, D], with each head normed and then rotated."""
        if self.theta is not None:
            return ops.apply_rope(x, positions, self.theta, norm=norm)
        low, high = (x if norm is None else ops.rms_norm(x, norm.weight, norm.eps)).chunk(2, dim=-1)
        cos, sin = (angles[:, :, None] for angles in self.cos_sin(positions))
        return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)

    def cos_sin(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Each is [B, N, D/2]."""
        return ops.rope_cos_sin(positions, self.frequencies, self.gain)


def rope_from_config(config: Any, device: torch.device, dims: int | None = None) -> Rope:
    """From a transformers config, which has gathered every spelling in `rope_parameters`.

    A family that heeds `partial_rotary_factor` gives how many `dims` of a head are rotated.
    """
    kind = config.rope_parameters.get("rope_type", "default")
    if kind not in UNSCALED + SCALED:
        known = ", ".join(UNSCALED + SCALED)
        raise InputError(f"The rope type {kind!r} is not supported; those that are: {known}.")
    # For the others, transformers fails on partial RoPE, or with the default type ignores it.
    is_partial = config.rope_parameters.get("partial_rotary_factor") not in (None, 1)
    if kind != "default" and is_partial and dims is None:
        raise InputError(f"A partial_rotary_factor is not supported with the rope type {kind!r}.")
    if kind in SCALED:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        if (factor := config.rope_parameters["factor"]) is not None or kind != "yarn":
            require_number("The rope's factor", factor)
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config)
        return Rope(frequencies.to(device), float(gain))
    theta = config.rope_parameters["rope_theta"]
    frequencies = rope.frequencies(theta, dims or config.head_dim, torch.device("cpu"))
    return Rope(frequencies.to(device), theta=theta)
