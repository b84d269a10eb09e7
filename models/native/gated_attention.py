"""The attention layers of Qwen3.5 and Qwen3-Next: QK norms, partial RoPE and an output gate.

Scores do not depend on the order of a head's dimensions. So the rows of q and k are reordered until
the rotated pairs are among those of full RoPE, and the other pairs get a frequency of 0.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.errors import InputError, require_number
from drafthead.kernels.structs import Norm
from drafthead.models.native.attention import Attention, AttentionSpec
from drafthead.models.native.layer import Shapes, linear_shapes
from drafthead.models.native.loader import Loader
from drafthead.models.native.rope import Rope, rope_from_config

FRACTION = "partial_rotary_factor"


@dataclass(frozen=True)
class GatedAttentionSpec(AttentionSpec):
    """The first of `qkv` has each head's query, then that head's gate."""

    qk_norms: tuple[str, ...] = ("self_attn.q_norm", "self_attn.k_norm")

    def check_config(self, name: str, config: Any) -> None:
        require_number(f"The {FRACTION} of {name}", config.rope_parameters.get(FRACTION, 1), most=1)
        if config.head_dim % 2 or not (rotated := _rotated_dims(config)) or rotated % 2:
            raise InputError(f"The head_dim and the {FRACTION} of {name} give no pairs to rotate.")

    def shapes(self, config: Any) -> Shapes:
        rows = 2 * config.num_attention_heads * config.head_dim
        doubled = linear_shapes(config, self.qkv[0], rows, config.hidden_size, self.qkv_bias)
        return super().shapes(config) | doubled

    def load(self, loader: Loader, index: int) -> Attention:
        config, size = loader.config, loader.config.head_dim
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        pairs, dims = _rotated_dims(config) // 2, torch.arange(size, device=loader.device)
        low, high, rest, more = dims.split([pairs, pairs, size // 2 - pairs, size // 2 - pairs])
        order = torch.cat([low, rest, high, more])

        def split(rows: Tensor) -> tuple[Tensor, Tensor]:
            """Of the weight or the bias: the rows of q, k and v, and those of the gate."""
            doubled, k, v = rows.unflatten(0, (-1, size)).split([2 * heads, kv_heads, kv_heads])
            qkv = torch.cat([doubled[::2, order], k[:, order], v])
            return qkv.flatten(0, 1), doubled[1::2].flatten(0, 1)

        weight, bias = loader.joined(index, self.qkv)
        parts = zip(split(weight), (None, None) if bias is None else split(bias), strict=True)
        qkv, gate = (loader.input_linear(index, self.norm, *part) for part in parts)
        rope = rope_from_config(config, loader.device, 2 * pairs)
        scale = torch.where(order < 2 * pairs, rope.gain, 1)  # YaRN's, on what it rotates
        q_norm, k_norm = (
            Norm(loader.gain(loader.path(index, name))[order] * scale, config.rms_norm_eps)
            for name in self.qk_norms
        )
        return Attention(
            qkv,
            loader.output_linear(*loader.joined(index, [self.out])),
            heads,
            kv_heads,
            size,
            Rope(F.pad(rope.frequencies, (0, size // 2 - pairs))),
            qk_norms=(q_norm, k_norm),
            gate=gate,
        )


def _rotated_dims(config: Any) -> int:
    return int(config.head_dim * config.rope_parameters.get(FRACTION, 1))
