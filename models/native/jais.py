"""What the first generation of Jais adds to GPT-2's layer: ALiBi attention and muP's scales.

ALiBi adds `slope * (key's position - query's position)` to a score, and the softmax ignores the
second term. So each head gets more channels, where a key holds its position and a query its slope,
and ordinary tree attention does the rest. The position is two digits in base 256, which bf16 holds
exactly. A node's position follows from its depth, and moves with its key when a path is committed.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.errors import InputError
from drafthead.kernels import ops
from drafthead.kernels.structs import KVSpan
from drafthead.models.cache import KVState
from drafthead.models.native.layer import ForwardPass, Mixer, Residual, Shapes, linear_shapes
from drafthead.models.native.linear import InputLinear, OutputLinear
from drafthead.models.native.loader import Loader

SLOPES = "transformer.relative_pe.slopes"  # a checkpoint may store them
RADIX = 256
EXTRA_CHANNELS = 16  # the two digits, and zeros that keep a head aligned
# For each config key, the only supported value and the default
REQUIRED = {
    "position_embedding_type": ("alibi", "learned"),
    "alibi_scaling": (None, None),
    "scale_attn_weights": (True, True),
    "scale_attn_by_inverse_layer_idx": (False, False),
}


def llama_settings(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Its config.json, with Llama's names added."""
    return {"tie_word_embeddings": True, **raw} | {
        "hidden_size": raw["n_embd"],
        "intermediate_size": raw.get("n_inner") or 4 * raw["n_embd"],
        "num_hidden_layers": raw["n_layer"],
        "num_attention_heads": raw["n_head"],
        "max_position_embeddings": raw["n_positions"],
        "hidden_act": raw["activation_function"],
        "rms_norm_eps": raw.get("layer_norm_epsilon", 1e-5),
    }


def mup_settings(config: Any) -> tuple[float, float, bool]:
    """The scales of the embedding and the logits, and whether scores are divided by D."""

    def mup(key: str, default: float = 1.0) -> float:
        return getattr(config, key, getattr(config, f"mup_{key}", default))

    alpha = 1.0 if hasattr(config, "width_scale") else mup("output_alpha")
    return mup("embeddings_scale"), alpha * mup("width_scale"), bool(mup("scale_qk_dot_by_d", 0))


def slopes_shape(config: Any, tensors: Mapping[str, Tensor]) -> Shapes:
    """A checkpoint stores the slopes as a vector, as a column, or not at all."""
    if SLOPES not in tensors:
        return {}
    return {SLOPES: (config.num_attention_heads, 1)[: max(tensors[SLOPES].ndim, 1)]}


class AlibiMetadata(NamedTuple):
    span: KVSpan
    digits: Tensor  # [B, N, 1, 2], of the positions
    slots: Tensor


@dataclass(frozen=True)
class AlibiAttention(Mixer):
    qkv: InputLinear
    out: OutputLinear
    heads: int
    head_size: int  # with the extra channels
    dtype: torch.dtype

    def new_state(self, layers: int, batch: int, slots: int, like: Tensor) -> KVState:
        return KVState.empty(layers, self.heads, self.head_size, batch, slots, like)

    def metadata(self, inputs: ForwardPass) -> AlibiMetadata:
        digits = inputs.once(_position_digits, self.dtype)
        return AlibiMetadata(inputs.span, digits, inputs.slots)

    def forward(self, stream: Residual, metadata: AlibiMetadata, state: Tensor) -> Residual:
        q, k, v = self.qkv(stream).unflatten(2, (3, self.heads, -1)).unbind(2)
        k[..., -EXTRA_CHANNELS : 2 - EXTRA_CHANNELS] = metadata.digits
        ops.write_kv(k, v, metadata.slots, state)
        attended = ops.tree_attention(q, state[0], state[1], metadata.span)
        return self.out(attended.flatten(2), residual=stream.x)


def _position_digits(inputs: ForwardPass, dtype: torch.dtype) -> Tensor:
    positions = inputs.positions
    return torch.stack([positions // RADIX, positions % RADIX], -1)[:, :, None].to(dtype)


@dataclass(frozen=True)
class AlibiSpec:
    norm: str
    qkv: str
    out: str

    def shapes(self, config: Any) -> Shapes:
        hidden, width = config.hidden_size, config.head_dim * config.num_attention_heads
        qkv = linear_shapes(config, self.qkv, 3 * width, hidden, bias=True)
        return qkv | linear_shapes(config, self.out, hidden, width, bias=True)

    def load(self, loader: Loader, index: int) -> AlibiAttention:
        config = loader.config
        for key, (only, default) in REQUIRED.items():
            if (found := getattr(config, key, default)) != only:
                raise InputError(f"{loader.name} has {key} {found!r}; only {only!r} runs.")
        heads, size = config.num_attention_heads, config.head_dim
        slopes = loader.tensors.get(SLOPES, _default_slopes(heads))
        slopes = slopes.flatten().float().to(loader.device)
        _, _, divides_by_d = mup_settings(config)
        scale = size ** (-1 if divides_by_d else -0.5)
        undo = math.sqrt(size + EXTRA_CHANNELS)  # the attention kernel divides its scores by this

        weight, bias = loader.joined(index, [self.qkv])
        assert bias is not None
        weight = F.pad(weight.float().unflatten(0, (3, -1, size)), (0, 0, 0, EXTRA_CHANNELS))
        bias = F.pad(bias.float().view(3, -1, size), (0, EXTRA_CHANNELS))
        weight[0] *= scale * undo
        bias[0] *= scale * undo
        bias[0, :, size], bias[0, :, size + 1] = slopes * undo * RADIX, slopes * undo
        out, out_bias = loader.joined(index, [self.out])
        out = F.pad(out.unflatten(1, (-1, size)), (0, EXTRA_CHANNELS)).flatten(1)
        return AlibiAttention(
            loader.input_linear(index, self.norm, weight.flatten(0, 2), bias.flatten()),
            loader.output_linear(out, out_bias),
            heads,
            size + EXTRA_CHANNELS,
            loader.dtype,
        )


def _default_slopes(heads: int) -> Tensor:
    """Those of the power of two below, then every other one of the next (Press et al., 2022)."""
    power = 1 << (heads.bit_length() - 1)
    steps = torch.cat([torch.arange(1, power + 1), torch.arange(heads - power) + 0.5])
    return 2 ** (-8 * steps / power)
