"""EAGLE-3 (Li et al., 2025): one Llama decoder layer over three base layers' features.

With g[t] a linear map of those layers at position t, and e the latest token's embedding:

    a ← g[t]
    at each depth:  q, k, v ← linear([norm(e), norm(a)]), with RoPE at position t + depth
                    a ← a + attention(q; the text up to t, this node's ancestors, and itself)
                    a ← a + swiglu(norm(a))
                    logits ← output·norm(a)

The text's keys and values are those of depth 0. Training unrolls the depths on the layer's own
outputs, which is the paper's "training-time test".

The options after `draft_vocab_size` are for imported heads. In one of several decoder layers, the
later ones are plain: their q, k and v read norm(a) alone.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.drafters.base import Drafter, Sample
from drafthead.drafters.layers import (
    MAX_LAYERS,
    NO_WINDOW,
    WINDOW,
    Context,
    Linear,
    RMSNorm,
    ScaledRope,
    Standardize,
    SwiGLU,
    attention,
    causal_span,
    feature_layers,
    is_copy_of,
    store_kv,
)
from drafthead.drafters.search import State
from drafthead.errors import InputError, require_count, require_flag, require_number
from drafthead.kernels import ops
from drafthead.kernels.structs import Norm
from drafthead.models.base import BaseModel, ModelSpec
from drafthead.models.cache import KVCache


class DecoderLayer(nn.Module):
    def add_weights(self, base: Any, inputs: int, eps: float, qk_norm: bool) -> None:
        """Not the constructor, because the head is itself its first layer, as stored heads are."""
        hidden, size = base.hidden_size, base.head_size
        self.hidden_norm = RMSNorm(hidden, eps)
        self.qkv = Linear(inputs, (base.heads + 2 * base.kv_heads) * size)
        self.attention_out = Linear(base.heads * size, hidden)
        self.mlp_norm, self.mlp = RMSNorm(hidden, eps), SwiGLU(hidden, base.mlp_size)
        if qk_norm:
            self.q_norm, self.k_norm = RMSNorm(size, eps), RMSNorm(size, eps)


class Eagle3(Drafter, DecoderLayer):
    usual_depth = 6
    embedding: Tensor | None
    later_layers: Any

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
        rope_scaling: dict[str, Any] | None = None,  # as in transformers
        qk_norm: bool = False,  # as in Qwen3
        windows: list[int | None] | None = None,  # one for each decoder layer; None in it is all
        own_embedding: bool = False,  # which is never trained
    ) -> None:
        require_number("drafter.eps", eps, zero=True)
        require_flag("drafter.norm_before_residual", norm_before_residual)
        require_flag("drafter.norm_output", norm_output)
        require_count("drafter.feature_norms", feature_norms, least=0)
        require_flag("drafter.qk_norm", qk_norm)
        require_flag("drafter.own_embedding", own_embedding)
        rare = {"rope_scaling": rope_scaling, "qk_norm": qk_norm, "windows": windows}
        rare["own_embedding"] = own_embedding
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
            **{key: value for key, value in rare.items() if value},  # so earlier releases load it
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
        self.theta, self.windows = base.rope_theta, _window_sizes(windows)
        self.rope = ScaledRope(rope_scaling, self.theta, self.head_size) if rope_scaling else None
        # Only a scale, so it folds into fc: the function is the paper's, and it trains faster.
        self.scale_features = Standardize(len(layers) * hidden)
        self.fc = Linear(len(layers) * hidden, hidden)
        self.embedding_norm = RMSNorm(hidden, eps)
        self.add_weights(base, 2 * hidden, eps, qk_norm)
        self.later_layers = nn.ModuleList(DecoderLayer() for _ in self.windows[1:])
        for layer in self.decoder_layers[1:]:
            layer.add_weights(base, hidden, eps, qk_norm)
        self.norm, self.lm_head = RMSNorm(hidden, eps), Linear(hidden, self.vocab_size)
        table = torch.empty(base.vocab_size, hidden).uniform_(-1, 1) if own_embedding else None
        self.register_buffer("embedding", table)
        self.uses_token_ids = own_embedding

    @property
    def decoder_layers(self) -> list[DecoderLayer]:
        return [self, *self.later_layers]

    def _embed(self, tokens: Tensor | None, base_embeddings: Tensor) -> Tensor:
        if tokens is None or self.embedding is None:
            return base_embeddings
        return F.embedding(tokens, self.embedding).to(base_embeddings.dtype)

    def _rotate(self, x: Tensor, positions: Tensor, depth: int, norm: Norm | None = None) -> Tensor:
        if self.rope is None:
            return ops.apply_rope(x, positions, self.theta, depth, norm)
        return self.rope(x, positions + depth, norm)

    def _project(
        self, layer: DecoderLayer, a: Tensor, embeddings: Tensor, positions: Tensor, depth: int
    ) -> tuple[Tensor, ...]:
        if layer is self:
            x = ops.norm_concat(embeddings, a, self.embedding_norm.inline, self.hidden_norm.inline)
        else:
            x = layer.hidden_norm(a)
        x = layer.qkv(x).unflatten(-1, (-1, self.head_size))
        qk, v = x.split(self.heads + self.kv_heads, dim=2)
        if not self.options.get("qk_norm"):
            return *self._rotate(qk, positions, depth).split(self.heads, dim=2), v
        q, k = qk.split(self.heads, dim=2)
        q = self._rotate(q, positions, depth, layer.q_norm.inline)
        return q, self._rotate(k, positions, depth, layer.k_norm.inline), v

    def _after_attention(self, layer: DecoderLayer, a: Tensor, attended: Tensor) -> Tensor:
        if layer is self and self.options["norm_before_residual"]:
            a = self.hidden_norm(a)
        return layer.mlp(layer.attention_out(attended.flatten(2), residual=a), layer.mlp_norm)

    def begin(
        self,
        features: Tensor,
        next_embeddings: Tensor,
        positions: Tensor,
        cache: KVCache | None,
        tokens: Tensor | None = None,
        next_tokens: Tensor | None = None,
    ) -> tuple[State, list[Context]]:
        g = features[..., : self.fc.in_features]
        if parts := self.options["feature_norms"]:
            g = g.unflatten(-1, (parts, -1))
            g = F.rms_norm(g, g.shape[-1:], eps=self.norm.eps).flatten(-2)
        a = g = self.fc(self.scale_features(g))
        embeddings = self._embed(next_tokens, next_embeddings)
        contexts: list[Context] = []
        spans: list[Tensor] = []  # each layer's `end` and `first`
        for i, layer in enumerate(self.decoder_layers):
            q, keys, values = self._project(layer, a, embeddings, positions, 0)
            contexts.append(store_kv(keys, values, positions, cache, i))
            spans += causal_span(positions, cache, self.windows[i])
            if i < len(self.later_layers):  # the next layer's keys come from this one's output
                a = self._after_attention(layer, a, attention(q, contexts[i], spans[-2:]))
        ancestors = [g.new_empty(*g.shape[:2], 0, self.head_size) for _ in contexts]
        return (g, *ancestors, positions, *spans), contexts

    def step(
        self,
        state: State,
        embeddings: Tensor,
        depth: int,
        context: list[Context],
        tokens: Tensor | None = None,
    ) -> tuple[State, Tensor]:
        a, *ancestors = state[: 1 + len(context)]
        positions, *spans = state[1 + len(context) :]
        embeddings = self._embed(tokens, embeddings)
        for i, layer in enumerate(self.decoder_layers):
            q, k, v = self._project(layer, a, embeddings, positions, depth)
            own = None
            if depth > 0:  # at depth 0, k and v are the text's last entry
                ancestors[i] = torch.cat([ancestors[i], k, v], dim=2)
                own = ancestors[i].unflatten(2, (depth, 2, self.kv_heads))
            attended = attention(q, context[i], spans[2 * i : 2 * i + 2], own)
            a = self._after_attention(layer, a, attended)
        normed = self.norm(a)
        a = normed if self.options["norm_output"] else a
        return (a, *ancestors, positions, *spans), normed

    def output(self, depth: int) -> Tensor:
        return self.lm_head.weight

    def new_cache(self, batch: int, slots: int) -> KVCache:
        layers = len(self.windows)
        return KVCache.empty(layers, self.kv_heads, self.head_size, batch, slots, self.fc.weight)

    def freeze(self) -> None:
        for layer in self.decoder_layers:
            layer.mlp_norm.fold_into(layer.mlp.gate_up)

    def attach(self, model: BaseModel) -> None:
        self.layers = feature_layers(model.spec, self.options["layers"], from_top=3)
        if self.embedding is not None and is_copy_of(self.embedding, model.embed, model.device):
            self.embedding, self.uses_token_ids = None, False  # most imports only hold a copy
            del self.options["own_embedding"]

    def initialize(self, model: BaseModel, sample: Sample) -> None:
        self.scale_features.fit(sample.features[:, : self.fc.in_features], centre=False)
        self.lm_head.weight.copy_(model.output.restricted_to(self.token_ids).weight)


def _window_sizes(windows: list[int | None] | None) -> list[int]:
    if windows is None:
        return [WINDOW]
    if not isinstance(windows, list) or not 1 <= len(windows) <= MAX_LAYERS:
        raise InputError(f"drafter.windows must list 1 to {MAX_LAYERS} layers, not {windows!r}.")
    sizes = [NO_WINDOW if window is None else window for window in windows]
    for size in sizes:
        require_count("Each of drafter.windows", size, most=NO_WINDOW)
    return sizes
