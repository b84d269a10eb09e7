"""The flagship: ReDrafter with a gated recurrence and one attention over the verified text.

With f[t] a linear map of several base layers at position t, and e the latest token's embedding,
joined by a table's rows for that token and for its hashed bigram:

    keys and values of the text ← linear([f[t], e of token t + 1])
    s ← f[t]
    at each depth:  x ← linear([s, e]) + linear(f[t])
                    x ← x + swiglu(norm(x))
                    x ← x + attention(norm(x), the text up to t)
                    x ← x + swiglu(norm(x))
                    s ← norm(x)
                    logits ← output·linear(s)

Nodes do not attend to each other, and all of them query from position t. So a node's state is one
vector, however deep it lies, and drafting writes to no cache.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
from drafthead.kernels.structs import NGrams
from drafthead.models.base import BaseModel, ModelSpec
from drafthead.models.cache import KVCache

HEAD_SIZE = 64
ROPE_THETA = 100_000.0


class ReDrafterAttn(Drafter):
    usual_depth = 6

    def __init__(
        self,
        base: ModelSpec,
        *,
        width: int | None,
        mlp_ratio: int,
        layers: list[int] | int | None,
        train_output: bool,
        draft_vocab_size: int | None = None,
        ngram_rows: int = 0,
        ngram_width: int = 128,
        bigram_dropout: float = 0.0,
    ) -> None:
        hidden = base.hidden_size
        width = min(-(-hidden // HEAD_SIZE) * HEAD_SIZE, 2048) if width is None else width
        require_count("drafter.width", width)
        require_count("drafter.mlp_ratio", mlp_ratio)
        require_flag("drafter.train_output", train_output)
        require_count("drafter.ngram_rows", ngram_rows, least=0)
        require_count("drafter.ngram_width", ngram_width)
        require_number("drafter.bigram_dropout", bigram_dropout, most=1, zero=True)
        if bigram_dropout and not ngram_rows:
            raise InputError("drafter.bigram_dropout needs a table, so set drafter.ngram_rows.")
        if width % HEAD_SIZE:
            raise InputError(f"drafter.width must be a multiple of {HEAD_SIZE}, not {width}.")
        layers = feature_layers(base, layers, from_top=3)
        super().__init__(
            base,
            width=width,
            mlp_ratio=mlp_ratio,
            layers=layers,
            train_output=train_output,
            draft_vocab_size=draft_vocab_size,
            ngram_rows=ngram_rows,
            ngram_width=ngram_width,
            # Stored only if it is set, since an older release could not load the head.
            **{"bigram_dropout": bigram_dropout} if bigram_dropout else {},
        )
        self.bigram_dropout = bigram_dropout
        self.uses_token_ids, inputs = ngram_rows > 0, width + hidden
        if self.uses_token_ids:
            self.ngrams = nn.Parameter(torch.zeros(ngram_rows, ngram_width))
            inputs += 2 * ngram_width
        self.layers, self.heads = layers, width // HEAD_SIZE
        features = (len(layers) + 1) * hidden
        self.layer_norm = RMSNorm(hidden).requires_grad_(False)
        self.scale_features, self.scale_embeddings = Standardize(features), Standardize(hidden)
        self.read, self.read_norm = Linear(features, width), RMSNorm(width)
        self.anchor, self.recur = Linear(width, width), Linear(inputs, width)
        self.first_norm, self.first_mlp = RMSNorm(width), SwiGLU(width, mlp_ratio * width)
        self.last_norm, self.last_mlp = RMSNorm(width), SwiGLU(width, mlp_ratio * width)
        self.attention_norm, self.state_norm = RMSNorm(width), RMSNorm(width)
        self.query, self.key_value = Linear(width, width), Linear(inputs, 2 * width)
        self.query_norm, self.key_norm = RMSNorm(HEAD_SIZE), RMSNorm(HEAD_SIZE)
        self.attention_out, self.to_hidden = Linear(width, width), Linear(width, hidden, bias=True)
        self.lm_head: Tensor
        if train_output:
            self.lm_head = nn.Parameter(torch.randn(self.vocab_size, hidden) * hidden**-0.5)
        else:  # the base model's own rows, which `attach` supplies and no file holds
            self.register_buffer("lm_head", None, persistent=False)

    def _normed_layers(self, features: Tensor) -> Tensor:
        return self.layer_norm(features.unflatten(-1, (-1, self.base.hidden_size))).flatten(-2)

    def _inputs(
        self, s: Tensor, embeddings: Tensor, tokens: Tensor | None, previous: Tensor | None = None
    ) -> Tensor:
        """[s, e]."""
        ngrams = None
        if tokens is not None and previous is not None:
            ngrams = NGrams(self.ngrams, tokens, previous)
        x = ops.norm_concat(s, embeddings, None, self.scale_embeddings.inline, ngrams)
        if not (ngrams and self.bigram_dropout and self.training and x.requires_grad):
            return x
        # A rare bigram's row would learn its few texts by heart.
        rest, bigram = x.tensor_split([-self.ngrams.shape[1]], -1)
        kept = F.dropout(torch.ones_like(bigram[..., :1]), self.bigram_dropout)
        return torch.cat([rest, bigram * kept], -1)

    def begin(
        self,
        features: Tensor,
        next_embeddings: Tensor,
        positions: Tensor,
        cache: KVCache | None,
        tokens: Tensor | None = None,
        next_tokens: Tensor | None = None,
    ) -> tuple[State, Context]:
        f = self.read_norm(self.read(self.scale_features(self._normed_layers(features))))
        entries = self.key_value(self._inputs(f, next_embeddings, next_tokens, tokens))
        keys, values = entries.unflatten(-1, (2, self.heads, HEAD_SIZE)).unbind(2)
        keys = ops.apply_rope(keys, positions, ROPE_THETA, norm=self.key_norm.inline)
        context = store_kv(keys, values, positions, cache)
        state = (f, self.anchor(f), positions, *causal_span(positions, cache))
        return state if tokens is None else (*state, tokens), context

    def step(
        self,
        state: State,
        embeddings: Tensor,
        depth: int,
        context: Context | Callable[[Tensor], Tensor],  # or the attention of an engine
        tokens: Tensor | None = None,
    ) -> tuple[State, Tensor]:
        s, anchor, positions, end, first, *previous = state
        x = self.recur(self._inputs(s, embeddings, tokens, *previous), residual=anchor)
        x = self.first_mlp(x, self.first_norm)
        q = self.query(x, norm=self.attention_norm.inline).unflatten(-1, (self.heads, HEAD_SIZE))
        q = ops.apply_rope(q, positions, ROPE_THETA, norm=self.query_norm.inline)
        attended = context(q) if callable(context) else attention(q, context, (end, first))
        x = self.last_mlp(self.attention_out(attended.flatten(2), residual=x), self.last_norm)
        s = self.state_norm(x)
        state = (s, anchor, positions, end, first, *([] if tokens is None else [tokens]))
        return state, s if self.frozen_bias is not None else self.to_hidden(s)

    @property
    def _takes_gathered(self) -> bool:
        # Whatever overrides or wraps either method expects tensors.
        methods = self.step, self.propose_candidates
        return tuple(getattr(method, "__func__", None) for method in methods) == _OWN_METHODS

    def output(self, depth: int) -> Tensor:
        return self.lm_head

    def vocabulary_weights(self, depth: int) -> set[Tensor]:
        return {self.lm_head, self.ngrams} if self.uses_token_ids else {self.lm_head}

    def new_cache(self, batch: int, slots: int) -> KVCache:
        return KVCache.empty(1, self.heads, HEAD_SIZE, batch, slots, self.read.weight)

    def attach(self, model: BaseModel) -> None:
        if not self.options["train_output"]:
            self.lm_head = model.output.restricted_to(self.token_ids).weight

    def freeze(self) -> None:
        self.first_norm.fold_into(self.first_mlp.gate_up)
        self.attention_norm.fold_into(self.query)
        self.last_norm.fold_into(self.last_mlp.gate_up)
        if self.options["width"] <= self.base.hidden_size:  # one GEMM then reads less than two
            rows = self.lm_head.float()
            rows = rows - rows.mean(0)  # no probability changes, and less is lost to rounding
            self.frozen_bias = rows @ self.to_hidden.bias.float()
            merged = (rows @ self.to_hidden.weight.float()).to(self.lm_head.dtype)
            del self.lm_head
            self.lm_head = merged

    def initialize(self, model: BaseModel, sample: Sample) -> None:
        self.scale_features.fit(self._normed_layers(sample.features))
        self.scale_embeddings.fit(sample.embeddings)
        self.to_hidden.bias.copy_(sample.features[:, -self.base.hidden_size :].mean(0))
        if self.options["train_output"]:
            self.lm_head.copy_(model.output.restricted_to(self.token_ids).weight)


_OWN_METHODS = ReDrafterAttn.step, ReDrafterAttn.propose_candidates
