"""The native runner for Llama checkpoints."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.kernels import ops
from drafthead.kernels.structs import Norm, Visible
from drafthead.kernels.twins.norm import fold_gain
from drafthead.models.base import BaseModel, ModelSpec, Projection
from drafthead.models.cache import MAX_DEPTH, KVCache
from drafthead.models.rope import rope_of
from drafthead.models.weights import check_shapes, fingerprint

Linear = tuple[Tensor, Tensor | None]  # a weight and its bias
EMBEDDING, OUTPUT = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Layer:
    """The gains of its two norms are folded into the matrices that follow them."""

    qkv: Linear
    attention_out: Linear
    gate_up: Linear
    down: Linear


class Llama(BaseModel):
    def __init__(
        self,
        name: str,
        config: Any,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        if config.hidden_act != "silu":
            raise InputError(f"{name} uses the activation {config.hidden_act!r}, not Llama's silu.")
        self.rope = rope_of(config, device)
        tensors = _without_redundant(tensors, config.tie_word_embeddings)
        tied = config.tie_word_embeddings and OUTPUT not in tensors
        check_shapes(tensors, _shapes(config, tied), name)

        def load(*keys: str) -> Tensor:
            return torch.cat([tensors[key].to(device, dtype) for key in keys])

        def merged(prefix: str, *names: str, after: str = "") -> Linear:
            weights, biases = ([f"{prefix}.{n}_proj.{end}" for n in names] for end in _ENDS)
            weight = load(*weights)
            weight = fold_gain(weight, load(f"{after}.weight")) if after else weight
            return weight, load(*biases) if biases[0] in tensors else None

        self.layers = [
            Layer(
                merged(f"{at}.self_attn", "q", "k", "v", after=f"{at}.input_layernorm"),
                merged(f"{at}.self_attn", "o"),
                merged(f"{at}.mlp", "gate", "up", after=f"{at}.post_attention_layernorm"),
                merged(f"{at}.mlp", "down"),
            )
            for at in (f"model.layers.{i}" for i in range(config.num_hidden_layers))
        ]
        self.norm = Norm(None, config.rms_norm_eps)
        self.embedding, self.final_gain = load(EMBEDDING), load("model.norm.weight")
        self.output = Projection(self.embedding if tied else load(OUTPUT))
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_size, self.context_length = config.head_dim, config.max_position_embeddings
        self.spec = ModelSpec(
            name,
            fingerprint(tensors),
            config.hidden_size,
            config.vocab_size,
            len(self.layers),
            self.heads,
            self.kv_heads,
            self.head_size,
            config.intermediate_size,
            config.rope_parameters["rope_theta"],
        )

    def embed(self, tokens: Tensor) -> Tensor:
        (rows,) = ops.take((self.embedding[None],), tokens.reshape(1, -1))
        return rows.view(*tokens.shape, self.spec.hidden_size)

    def new_cache(self, batch: int, slots: int) -> KVCache:
        return self._cache(len(self.layers), batch, slots)

    def _cache(self, layers: int, batch: int, slots: int) -> KVCache:
        return KVCache.empty(layers, self.kv_heads, self.head_size, batch, slots, self.embedding)

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        cache: KVCache | None = None,
        tree_mask: Tensor | None = None,
        layers: Sequence[int] = (),
        max_depth: int = MAX_DEPTH,
    ) -> tuple[Tensor, Tensor]:
        batch, nodes = tokens.shape
        cache = cache or self._cache(1, batch, nodes)  # one layer's worth, used by each in turn
        if tree_mask is None:
            visible = Visible.causal(positions)
        else:
            visible = cache.visible(tree_mask, max_depth)
        angles, x, norm, inputs = self.rope(positions), self.embed(tokens), self.norm, {}
        for index, layer in enumerate(self.layers):  # five launches, for a few rows
            if index in layers:
                inputs[index] = x
            kv = cache.data[index % len(cache.data)]
            q = ops.rope_and_cache(x, *layer.qkv, norm, angles, kv, cache.lengths)
            seen = ops.tree_attention(q, kv[0], kv[1], visible)
            x, norm = ops.add_linear(seen.flatten(2), *layer.attention_out, x, self.norm)
            gated = ops.linear(x, *layer.gate_up, norm=norm, activation="swiglu")
            x, norm = ops.add_linear(gated, *layer.down, x, self.norm)
        x = ops.rms_norm(x, self.final_gain, self.norm.eps)
        return x, torch.cat([*(inputs[index] for index in layers), x], dim=-1) if layers else x


_ENDS = ("weight", "bias")


def _without_redundant(tensors: Mapping[str, Tensor], tied: bool) -> dict[str, Tensor]:
    """Some checkpoints also store their rope frequencies, or a tied matrix under either name."""
    kept = {name: t for name, t in tensors.items() if not name.endswith("rotary_emb.inv_freq")}
    if (
        tied
        and OUTPUT in kept
        and torch.equal(kept.setdefault(EMBEDDING, kept[OUTPUT]), kept[OUTPUT])
    ):
        del kept[OUTPUT]
    return kept


def _shapes(config: Any, tied: bool) -> dict[str, tuple[int, ...]]:
    """The checkpoint's tensors, by transformers' names."""
    hidden, inner = config.hidden_size, config.intermediate_size
    q = config.num_attention_heads * config.head_dim
    kv = config.num_key_value_heads * config.head_dim
    linears = {
        "self_attn.q": (q, hidden),
        "self_attn.k": (kv, hidden),
        "self_attn.v": (kv, hidden),
        "self_attn.o": (hidden, q),
        "mlp.gate": (inner, hidden),
        "mlp.up": (inner, hidden),
        "mlp.down": (hidden, inner),
    }
    shapes: dict[str, tuple[int, ...]] = {"model.norm.weight": (hidden,)}
    for name in [EMBEDDING] if tied else [EMBEDDING, OUTPUT]:
        shapes[name] = (config.vocab_size, hidden)
    for at in (f"model.layers.{i}" for i in range(config.num_hidden_layers)):
        shapes[f"{at}.input_layernorm.weight"] = (hidden,)
        shapes[f"{at}.post_attention_layernorm.weight"] = (hidden,)
        for name, shape in linears.items():
            shapes[f"{at}.{name}_proj.weight"] = shape
            if config.mlp_bias if name.startswith("mlp") else config.attention_bias:
                shapes[f"{at}.{name}_proj.bias"] = shape[:1]
    return shapes
