"""A native model: the embedding, the loop over a family's layers, and their cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from drafthead.kernels import ops
from drafthead.kernels.quantization import W8A8
from drafthead.kernels.structs import KVSpan
from drafthead.models.base import BaseModel, ModelSpec, Projection
from drafthead.models.cache import MAX_DEPTH, KVCache, pass_span
from drafthead.models.layer_weights import LayerWeights
from drafthead.models.loading.weights import OUTPUT, fingerprint
from drafthead.models.native.families import Family
from drafthead.models.native.layer import ForwardPass, Layer, Mixer, Residual
from drafthead.models.native.loader import Loader


def spec_of(name: str, identity: str | None, config: Any) -> ModelSpec:
    return ModelSpec(
        name,
        identity,
        config.hidden_size,
        config.vocab_size,
        config.num_hidden_layers,
        config.num_attention_heads,
        config.num_key_value_heads,
        config.head_dim,
        config.intermediate_size,
        config.rope_parameters["rope_theta"],
    )


class NativeModel(BaseModel):
    """A model that runs on `ops`. `quant` applies to its layers, not its embedding or output."""

    def __init__(
        self,
        name: str,
        family: Family,
        config: Any,
        tensors: Mapping[str, Tensor],
        dtype: torch.dtype,
        device: torch.device,
        quant: str | None = None,
        identity: str | None = None,
    ) -> None:
        """`identity` is its fingerprint, if the caller has one."""
        tensors = family.checked(name, config, tensors)
        self.quant, self.in_transformers = quant, family.in_transformers
        length = config.max_position_embeddings
        self.context_length = min(length, family.max_context or length)
        # The twins' attention holds a chunk's whole mask and scores, while the kernel's is tiled.
        self.prefill_chunk = 8192 if device.type == "cuda" and ops.uses_triton(device) else 512
        self.spec = spec_of(name, identity or fingerprint(tensors), config)
        loader = Loader(name, family, config, tensors, dtype, device, quant)
        self.embedding = loader.tensor(family.embedding)
        output = loader.tensor(OUTPUT) if OUTPUT in tensors else self.embedding
        if family.scales:
            embedding_scale, logit_scale = family.scales(config)
            self.embedding, output = self.embedding * embedding_scale, output * logit_scale
        if type(self).embed is NativeModel.embed:
            self.embedding_table = self.embedding
        self.output = Projection(output)
        self.layer_weights = LayerWeights.of(family.shapes(config, tied=True), config)
        self.final_norm = loader.norm(family.final_norm)
        self.layers = [self._load_layer(loader, index) for index in range(config.num_hidden_layers)]
        reasons = (layer.mixer.why_not_invariant for layer in self.layers)
        self.why_not_invariant = next(filter(None, reasons), None)
        if quant == W8A8:
            self.why_not_invariant = "the reduction order of a w8a8 GEMM depends on the batch"
        for layer in self.layers:
            if reason := layer.feed_forward.why_not_captured:
                self.run_eagerly(reason)

        # Mixers of one class share a state. A layer's key is which state, and its index in that.
        groups: dict[type, list[Mixer]] = {}
        self._state_keys = []
        for layer in self.layers:
            group = groups.setdefault(type(layer.mixer), [])
            self._state_keys.append((list(groups).index(type(layer.mixer)), len(group)))
            group.append(layer.mixer)
        self._mixer_groups = list(groups.values())

    def _load_layer(self, loader: Loader, index: int) -> Layer:
        mixer, feed_forward = loader.family.blocks(loader.config, index)
        return Layer(mixer.load(loader, index), feed_forward.load(loader, index))

    def embed(self, tokens: Tensor) -> Tensor:
        (rows,) = ops.gather_nodes((self.embedding[None],), tokens.reshape(1, -1))
        return rows.view(*tokens.shape, self.spec.hidden_size)

    def new_cache(self, batch: int, slots: int, scratch: bool = False) -> KVCache:
        """A `scratch` cache serves a single pass: it has one layer's state, which all reuse."""
        states = [
            group[0].new_state(1 if scratch else len(group), batch, slots, self.embedding)
            for group in self._mixer_groups
        ]
        return KVCache(tuple(states), self.embedding.new_zeros(batch, dtype=torch.int64))

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        cache: KVCache | None = None,
        tree_mask: Tensor | None = None,
        layers: Sequence[int] = (),
        max_depth: int = MAX_DEPTH,
    ) -> tuple[Tensor, Tensor]:
        span = pass_span(positions, cache, tree_mask, max_depth)
        if cache is None:
            cache = self.new_cache(len(tokens), tokens.shape[1], scratch=True)
        return self.forward_span(tokens, positions, cache, span, tree_mask, layers)

    def forward_span(
        self,
        tokens: Tensor,
        positions: Tensor,
        cache: KVCache,
        span: KVSpan,
        tree_mask: Tensor | None = None,
        layers: Sequence[int] = (),
    ) -> tuple[Tensor, Tensor]:
        """`forward`, with the cache slots that each token attends to given as `span`."""
        inputs = self._prepare(ForwardPass(tokens, positions, cache, span, tree_mask))
        metadata = [layer.mixer.metadata(inputs) for layer in self.layers]

        stream, features = Residual(self._input_embeddings(inputs)), {}
        for index, layer in enumerate(self.layers):
            if index in layers:
                features[index] = stream.x
            group, member = self._state_keys[index]
            stream = layer.mixer.forward(stream, metadata[index], cache.states[group].layer(member))
            stream = layer.feed_forward.forward(stream, inputs)
        x = self.final_norm(stream.x)
        return x, torch.cat([*(features[index] for index in layers), x], dim=-1) if layers else x

    # A model with images overrides these two.

    def _prepare(self, inputs: ForwardPass) -> ForwardPass:
        return inputs

    def _input_embeddings(self, inputs: ForwardPass) -> Tensor:
        return self.embed(inputs.tokens)
