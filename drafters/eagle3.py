"""EAGLE-3 (Li et al., 2025): one Llama decoder layer over three base layers' features.

With g[t] a linear map of those layers at position t, and e the latest token's embedding:

    a ← g[t]
    at each depth:  q, k, v ← linear([norm(e), norm(a)]), with RoPE at position t + depth
                    a ← a + attention(q; the text up to t, this node's ancestors, and itself)
                    a ← a + swiglu(norm(a))
                    logits ← output·norm(a)

The text's keys and values are those of depth 0. Training unrolls the depths on the layer's own
outputs, which is the paper's "training-time test".

The options after `draft_vocab_size` are for heads imported from speculators, which has more norms.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.drafters.base import Drafter, Sample
from drafthead.drafters.layers import (
    Context,
    Linear,
    RMSNorm,
    Standardize,
    SwiGLU,
    attention,
    causal_span,
    feature_layers,
    store_kv,
)
from drafthead.drafters.search import State
from drafthead.errors import InputError, require_count, require_flag, require_number
from drafthead.kernels import ops
from drafthead.models.base import BaseModel, ModelSpec
from drafthead.models.cache import KVCache


class Eagle3(Drafter):
    usual_depth = 6

    def __init__(
        self,
        base: ModelSpec,
        *,
        layers: list[int] | None,
        draft_vocab_size: int | None = None,
        eps: float = 1e-5,
        feature_norms: int = 0,  # the features are normed in this many equal parts
        norm_before_residual: bool = False,  # attention is added to norm(a)
        norm_output: bool = False,  # the next depth gets norm(a)
    ) -> None:
        require_number("drafter.eps", eps, zero=True)
        require_flag("drafter.norm_before_residual", norm_before_residual)
        require_flag("drafter.norm_output", norm_output)
        require_count("drafter.feature_norms", feature_norms, least=0)
        if base.num_layers is not None:  # an imported head learns the count in `attach`
            layers = feature_layers(base, layers, from_top=3)
        super().__init__(
            base,
            layers=layers,
            draft_vocab_size=draft_vocab_size,
            eps=eps,
            feature_norms=feature_norms,
            norm_before_residual=norm_before_residual,
            norm_output=norm_output,
        )
        layers = layers or feature_layers(base, None, from_top=3)
        if not (
            base.heads and base.kv_heads and base.head_size and base.mlp_size and base.rope_theta
        ):
            raise InputError("EAGLE-3 copies the base model's layer, whose sizes are not known.")
        self.layers, hidden = layers, base.hidden_size
        if len(layers) * hidden % (feature_norms or 1):
            raise InputError(f"drafter.feature_norms={feature_norms} does not divide the features.")
        self.heads, self.kv_heads, self.head_size = base.heads, base.kv_heads, base.head_size
        self.theta = base.rope_theta
        # Only a scale, so it folds into fc: the function is the paper's, and it trains faster.
        self.scale_features = Standardize(len(layers) * hidden)
        self.fc = Linear(len(layers) * hidden, hidden)
        self.embedding_norm, self.hidden_norm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.qkv = Linear(2 * hidden, (self.heads + 2 * self.kv_heads) * self.head_size)
        self.attention_out = Linear(self.heads * self.head_size, hidden)
        self.mlp_norm, self.mlp = RMSNorm(hidden, eps), SwiGLU(hidden, base.mlp_size)
        self.norm, self.lm_head = RMSNorm(hidden, eps), Linear(hidden, self.vocab_size)

    def _project(
        self, a: Tensor, embeddings: Tensor, positions: Tensor, depth: int
    ) -> tuple[Tensor, ...]:
        x = self.qkv(
            ops.norm_concat(embeddings, a, self.embedding_norm.inline, self.hidden_norm.inline)
        )
        qk, v = x.unflatten(-1, (-1, self.head_size)).split(self.heads + self.kv_heads, dim=2)
        return *ops.apply_rope(qk, positions, self.theta, depth).split(self.heads, dim=2), v

    def begin(
        self, features: Tensor, next_embeddings: Tensor, positions: Tensor, cache: KVCache | None
    ) -> tuple[State, Context]:
        g = features[..., : self.fc.in_features]
        if parts := self.options["feature_norms"]:
            g = g.unflatten(-1, (parts, -1))
            g = F.rms_norm(g, g.shape[-1:], eps=self.norm.eps).flatten(-2)
        g = self.fc(self.scale_features(g))
        _, keys, values = self._project(g, next_embeddings, positions, 0)
        context, span = store_kv(keys, values, positions, cache), causal_span(positions, cache)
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
        attended = attention(q, context, (end, first), own)
        if self.options["norm_before_residual"]:
            a = self.hidden_norm(a)
        a = self.mlp(self.attention_out(attended.flatten(2), residual=a), self.mlp_norm)
        normed = self.norm(a)
        a = normed if self.options["norm_output"] else a
        return (a, ancestors, positions, end, first), normed

    def output(self, depth: int) -> Tensor:
        return self.lm_head.weight

    def new_cache(self, batch: int, slots: int) -> KVCache:
        return KVCache.empty(1, self.kv_heads, self.head_size, batch, slots, self.fc.weight)

    def freeze(self) -> None:
        self.mlp_norm.fold_into(self.mlp.gate_up)

    def attach(self, model: BaseModel) -> None:
        self.layers = feature_layers(model.spec, self.options["layers"], from_top=3)

    def initialize(self, model: BaseModel, sample: Sample) -> None:
        self.scale_features.fit(sample.features[:, : self.fc.in_features], centre=False)
        self.lm_head.weight.copy_(model.output.restricted_to(self.token_ids).weight)
