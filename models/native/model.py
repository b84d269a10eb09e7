"""What the native runners share: loading matrices, the embedding, the cache and the layer loop."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from drafthead.kernels import ops
from drafthead.kernels.quantization import Weight, quantize
from drafthead.kernels.structs import KVSpan, Norm
from drafthead.kernels.twins.norm import fold_gain
from drafthead.models.base import BaseModel, ModelSpec, Projection
from drafthead.models.cache import MAX_DEPTH, KVCache, chunk_span, tree_span
from drafthead.models.loading.config import NOT_IN_TRANSFORMERS, OUTPUT, checked, embedding_name
from drafthead.models.loading.weights import fingerprint

Linear = tuple[Weight, Tensor | None]  # a weight and its bias
Block = Callable[[int, Tensor, Tensor], Tensor]  # a layer's index, input and cache, to its output


@dataclass(frozen=True)
class Layer:
    qkv: Linear
    attention_out: Linear
    gate_up: Linear
    down: Linear
    attention_norm: Norm | None = None  # the RMSNorms that `qkv` and `gate_up` apply on the way
    mlp_norm: Norm | None = None


@dataclass(frozen=True)
class Loader:
    """From a checkpoint's tensors to the model's."""

    tensors: Mapping[str, Tensor]
    dtype: torch.dtype
    device: torch.device
    quant: str | None

    def __call__(self, *keys: str) -> Tensor:
        return torch.cat([self.tensors[key].to(self.device, self.dtype) for key in keys])

    def layer(self, at: str, eps: float, *parts: Sequence[str]) -> Layer:
        """Each of its four matrices joins the linear layers that a part names.

        The norms' gains are folded into the matrices that follow them. int4 has too few levels
        for that, and its kernel takes its norm in a launch of its own anyway.
        """
        gains = [self(f"{at}.{name}_layernorm.weight") for name in ("input", "post_attention")]
        folds, linears = self.quant != "int4", []
        for names, gain in zip(parts, (gains[0], None, gains[1], None), strict=True):
            weights, biases = ([f"{at}.{n}.{end}" for n in names] for end in ("weight", "bias"))
            weight = self(*weights)
            weight = fold_gain(weight, gain) if folds and gain is not None else weight
            linears.append(
                self.linear(weight, self(*biases) if biases[0] in self.tensors else None)
            )
        qkv, out, gate_up, down = linears
        return Layer(qkv, out, gate_up, down, *(Norm(None if folds else g, eps) for g in gains))

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        weight = weight.to(self.dtype).contiguous()
        bias = None if bias is None else bias.to(self.dtype)
        return quantize(weight, self.quant) if self.quant else weight, bias


class Native(BaseModel):
    """A model that runs on `ops`. `quant` concerns its layers, and not its embedding or output."""

    family = ""  # where the config does not name it

    def __init__(
        self,
        name: str,
        config: Any,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype,
        device: torch.device,
        quant: str | None = None,
    ) -> None:
        self.family = self.family or config.model_type
        tensors = checked(name, self.family, config, tensors)
        self.quant, self.in_transformers = quant, self.family not in NOT_IN_TRANSFORMERS
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_size, self.context_length = config.head_dim, config.max_position_embeddings
        self.layer_count = config.num_hidden_layers
        # The twins' attention holds a chunk's whole mask and scores, while the kernel's is tiled.
        self.prefill_chunk = 8192 if device.type == "cuda" and ops.uses_triton(device) else 512
        self.spec = ModelSpec(
            name,
            fingerprint(tensors),
            config.hidden_size,
            config.vocab_size,
            self.layer_count,
            self.heads,
            self.kv_heads,
            self.head_size,
            config.intermediate_size,
            config.rope_parameters["rope_theta"],
        )
        load = Loader(tensors, dtype, device, quant)
        self.embedding = load(embedding_name(self.family))
        self.output = Projection(load(OUTPUT) if OUTPUT in tensors else self.embedding)
        self._load(config, load)

    @abstractmethod
    def _load(self, config: Any, load: Loader) -> None: ...

    @abstractmethod
    def _begin(
        self, tokens: Tensor, positions: Tensor, cache: KVCache, visible: KVSpan, is_tree: bool
    ) -> tuple[Tensor, Block]:
        """The first layer's input, and how a layer runs in this pass."""

    @abstractmethod
    def _final_norm(self, x: Tensor) -> Tensor: ...

    def embed(self, tokens: Tensor) -> Tensor:
        (rows,) = ops.gather_nodes((self.embedding[None],), tokens.reshape(1, -1))
        return rows.view(*tokens.shape, self.spec.hidden_size)

    def new_cache(self, batch: int, slots: int) -> KVCache:
        return self._cache(self.layer_count, batch, slots)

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
        if cache is None:
            cache = self._cache(1, *tokens.shape)  # one layer's worth, used by each in turn
            visible = KVSpan.causal(positions)
        elif tree_mask is None:
            visible = chunk_span(positions)
        else:
            visible = tree_span(tree_mask, cache.lengths, max_depth)
        x, block = self._begin(tokens, positions, cache, visible, tree_mask is not None)
        inputs = {}
        for index in range(self.layer_count):
            if index in layers:
                inputs[index] = x
            x = block(index, x, cache.data[index % len(cache.data)])
        x = self._final_norm(x)
        return x, torch.cat([*(inputs[index] for index in layers), x], dim=-1) if layers else x
