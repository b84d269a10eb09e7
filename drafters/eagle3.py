"""EAGLE-3 (Li et al., 2025): one Llama decoder layer over three base layers' features.

With g[t] a linear map of those layers at position t, and e the latest token's embedding:

    a ← g[t]
    at each depth:  q, k, v ← linear([norm(e), norm(a)]), rotated to position t + depth
                    a ← a + attention(q; the text up to t, this node's ancestors, and itself)
                    a ← a + swiglu(norm(a))
                    logits ← output·norm(a)

The text's keys and values are those of depth 0. Training unrolls the depths on the layer's own
outputs, which is the paper's "training-time test".
"""

import torch
from torch import Tensor

from drafthead.drafters.base import Drafter, Sample, State
from drafthead.drafters.layers import (
    Context,
    Linear,
    RMSNorm,
    Standardize,
    SwiGLU,
    feature_layers,
    remember,
)
from drafthead.errors import InputError
from drafthead.kernels import ops
from drafthead.kernels.structs import Visible
from drafthead.models.base import BaseModel, ModelSpec
from drafthead.models.cache import KVCache


class Eagle3(Drafter):
    usual_depth = 6

    def __init__(
        self, base: ModelSpec, *, layers: list[int] | None, draft_vocab_size: int | None = None
    ) -> None:
        layers = feature_layers(base, layers, from_top=3)
        super().__init__(base, layers=layers, draft_vocab_size=draft_vocab_size)
        if not (
            base.heads and base.kv_heads and base.head_size and base.mlp_size and base.rope_theta
        ):
            raise InputError("EAGLE-3 copies the base model's layer, whose sizes are not known.")
        self.layers, hidden = layers, base.hidden_size
        self.heads, self.kv_heads, self.head_size = base.heads, base.kv_heads, base.head_size
        self.theta = base.rope_theta
        # Only a scale, so it folds into fc: the function is the paper's, and it trains faster.
        self.scale_features = Standardize(len(layers) * hidden)
        self.fc = Linear(len(layers) * hidden, hidden)
        self.embedding_norm, self.hidden_norm = RMSNorm(hidden), RMSNorm(hidden)
        self.qkv = Linear(2 * hidden, (self.heads + 2 * self.kv_heads) * self.head_size)
        self.attention_out = Linear(self.heads * self.head_size, hidden)
        self.mlp_norm, self.mlp = RMSNorm(hidden), SwiGLU(hidden, base.mlp_size)
        self.norm, self.lm_head = RMSNorm(hidden), Linear(hidden, self.vocab_size)

    def _project(
        self, a: Tensor, embeddings: Tensor, positions: Tensor, depth: int
    ) -> tuple[Tensor, ...]:
        x = self.qkv(ops.join(embeddings, a, self.embedding_norm.inline, self.hidden_norm.inline))
        qk, v = x.unflatten(-1, (-1, self.head_size)).split(self.heads + self.kv_heads, dim=2)
        return *ops.rotate(qk, positions, self.theta, depth).split(self.heads, dim=2), v

    def begin(
        self, features: Tensor, next_embeddings: Tensor, positions: Tensor, cache: KVCache | None
    ) -> tuple[State, Context]:
        g = self.fc(self.scale_features(features[..., : self.fc.in_features]))
        _, keys, values = self._project(g, next_embeddings, positions, 0)
        context, span = remember(keys, values, positions, cache)
        ancestors = g.new_empty(*g.shape[:2], 0, self.head_size)
        return (g, ancestors, positions, *span), context

    def step(
        self, state: State, embeddings: Tensor, depth: int, context: Context
    ) -> tuple[State, Tensor]:
        a, ancestors, positions, end, first = state
        q, k, v = self._project(a, embeddings, positions, depth)
        own = None
        if depth > 0:  # at depth 0, k and v are the text's last entry
            ancestors = torch.cat([ancestors, k, v], dim=2)
            own = ancestors.unflatten(2, (depth, 2, self.kv_heads))
        seen = ops.tree_attention(q, *context, Visible(end, first), own)
        a = self.mlp(self.attention_out(seen.flatten(2), residual=a), self.mlp_norm)
        return (a, ancestors, positions, end, first), self.norm(a)

    def output(self, depth: int) -> Tensor:
        return self.lm_head.weight

    def new_cache(self, batch: int, slots: int) -> KVCache:
        return KVCache.empty(1, self.kv_heads, self.head_size, batch, slots, self.fc.weight)

    def freeze(self) -> None:
        self.mlp_norm.fold_into(self.mlp.gate_up)

    def initialize(self, model: BaseModel, sample: Sample) -> None:
        self.scale_features.fit(sample.features[:, : self.fc.in_features], centre=False)
        self.lm_head.weight.copy_(model.output.restricted_to(self.token_ids).weight)
