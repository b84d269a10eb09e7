"""Rotary position embeddings: the frequencies that a config asks for, and their angles."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.kernels import ops
from drafthead.kernels.twins import rope

# "dynamic" departs from "default" only past the context length, where decoding stops.
SCALED = ("linear", "llama3", "yarn")
UNSCALED = ("default", "dynamic")


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # [D/2], fp32
    gain: float = 1.0  # YaRN's factor on queries and keys

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """cos and sin, [B, N, D/2]."""
        return ops.angles(positions, self.frequencies, self.gain)


def rope_of(config: Any, device: torch.device) -> Rope:
    """From a transformers config, which has gathered every spelling in `rope_parameters`."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    kind = config.rope_parameters.get("rope_type", "default")
    if kind not in UNSCALED + SCALED:
        known = ", ".join(UNSCALED + SCALED)
        raise InputError(f"The rope type {kind!r} is not supported; those that are: {known}.")
    if kind in SCALED:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config)
    else:
        theta = config.rope_parameters["rope_theta"]
        frequencies, gain = rope.frequencies(theta, config.head_dim, torch.device("cpu")), 1.0
    return Rope(frequencies.to(device), float(gain))
