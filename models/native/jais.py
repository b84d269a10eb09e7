"""The first generation of Jais: GPT-2's layer with ALiBi, SwiGLU and muP's scales.

ALiBi adds `slope * (key's position - query's position)` to a score, and the softmax ignores the
second term. So each head gets more channels, where a key holds its position and a query its slope,
and ordinary tree attention does the rest. The position is two digits in base 256, which bf16 holds
exactly. A node's position follows from its depth, and moves with its key when a path is kept.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.errors import InputError
from drafthead.kernels import ops
from drafthead.kernels.structs import KVSpan
from drafthead.models.base import Projection
from drafthead.models.cache import KVCache
from drafthead.models.loading.config import SLOPES
from drafthead.models.native.model import Block, Layer, Loader, Native

BASE = 256
ADDED = 16  # channels: the two digits, and zeros that keep a head aligned
# Each key's only value that runs here, and what its absence means
REQUIRED = {
    "position_embedding_type": ("alibi", "learned"),
    "alibi_scaling": (None, None),
    "scale_attn_weights": (True, True),
    "scale_attn_by_inverse_layer_idx": (False, False),
}


def mup_settings(config: Any) -> tuple[float, float, bool]:
    """The scales of the embedding and the logits, and whether scores are divided by D."""

    def mup(key: str, default: float = 1.0) -> float:
        return getattr(config, key, getattr(config, f"mup_{key}", default))

    alpha = 1.0 if hasattr(config, "width_scale") else mup("output_alpha")
    return mup("embeddings_scale"), alpha * mup("width_scale"), bool(mup("scale_qk_dot_by_d", 0))


class Jais(Native):
    family = "jais"

    def _load(self, config: Any, load: Loader) -> None:
        for key, (only, default) in REQUIRED.items():
            if (found := getattr(config, key, default)) != only:
                raise InputError(f"{self.spec.name} has {key} {found!r}; only {only!r} runs.")

        embedding_scale, logit_scale, divides_by_d = mup_settings(config)
        self.output = Projection(self.output.weight * logit_scale)
        self.embedding = self.embedding * embedding_scale
        self.context_length = min(self.context_length, BASE * BASE)
        self.eps = getattr(config, "layer_norm_epsilon", 1e-5)

        scale = self.head_size ** (-1 if divides_by_d else -0.5)
        slopes = load.tensors.get(SLOPES, _usual_slopes(self.heads)).flatten().float()
        places = [f"transformer.h.{index}" for index in range(self.layer_count)]
        self.layers = [self._layer(load, at, scale, slopes.to(load.device)) for at in places]
        names = [*(f"{at}.ln_{n}" for at in places for n in (1, 2)), "transformer.ln_f"]
        self.norms = [(load(f"{name}.weight"), load(f"{name}.bias")) for name in names]
        self.head_size += ADDED

    def _layer(self, load: Loader, at: str, scale: float, slopes: Tensor) -> Layer:
        def conv(*names: str) -> tuple[Tensor, Tensor]:
            weight = torch.cat([load(f"{at}.{name}.weight").T for name in names])
            return weight.float(), load(*(f"{at}.{name}.bias" for name in names)).float()

        size = self.head_size
        undo = math.sqrt(size + ADDED)  # attention divides its scores by this
        weight, bias = conv("attn.c_attn")
        weight = F.pad(weight.unflatten(0, (3, -1, size)), (0, 0, 0, ADDED))
        bias = F.pad(bias.view(3, -1, size), (0, ADDED))
        weight[0] *= scale * undo
        bias[0] *= scale * undo
        bias[0, :, size], bias[0, :, size + 1] = slopes * undo * BASE, slopes * undo
        out, out_bias = conv("attn.c_proj")
        return Layer(
            load.linear(weight.flatten(0, 2), bias.flatten()),
            load.linear(F.pad(out.unflatten(1, (-1, size)), (0, ADDED)).flatten(1), out_bias),
            load.linear(*conv("mlp.c_fc2", "mlp.c_fc")),
            load.linear(*conv("mlp.c_proj")),
        )

    def _begin(
        self, tokens: Tensor, positions: Tensor, cache: KVCache, visible: KVSpan, is_tree: bool
    ) -> tuple[Tensor, Block]:
        digits = torch.stack([positions // BASE, positions % BASE], -1)[:, :, None].to(self.dtype)
        slots = cache.next_slots(tokens.shape[1])

        def block(index: int, x: Tensor, kv: Tensor) -> Tensor:
            layer = self.layers[index]
            qkv = ops.linear(self._norm(x, 2 * index), *layer.qkv)
            q, k, v = qkv.unflatten(2, (3, self.heads, -1)).unbind(2)
            k[..., -ADDED : 2 - ADDED] = digits
            ops.write_kv(k, v, slots, kv)
            seen = ops.tree_attention(q, kv[0], kv[1], visible)
            x = ops.linear(seen.flatten(2), *layer.attention_out, residual=x)
            gated = ops.linear(self._norm(x, 2 * index + 1), *layer.gate_up, activation="swiglu")
            return ops.linear(gated, *layer.down, residual=x)

        return self.embed(tokens), block

    def _norm(self, x: Tensor, index: int) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self.norms[index], self.eps)

    def _final_norm(self, x: Tensor) -> Tensor:
        return self._norm(x, -1)


def _usual_slopes(heads: int) -> Tensor:
    """Those of the power of two below, then every other one of the next (Press et al., 2022)."""
    power = 1 << (heads.bit_length() - 1)
    steps = torch.cat([torch.arange(1, power + 1), torch.arange(heads - power) + 0.5])
    return 2 ** (-8 * steps / power)
