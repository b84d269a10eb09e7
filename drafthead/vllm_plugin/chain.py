"""A head that drafts one chain for each request of an engine's batch. It needs no vLLM.

The requests' tokens lie end to end, T in all. `read` takes what the base model made of them,
`begin` caches their keys and values and drafts from each, and `step` goes one token deeper in each
of B requests. Between them everything stays in buffers, so the last two can be CUDA graphs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from drafthead.decoding.expansion import top_tokens
from drafthead.drafters.base import Drafter, call_begin, call_step
from drafthead.drafters.search import Embed, State
from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS

# The engine's attention over its paged cache, from queries, keys and values [T, heads * D]. It
# first caches the keys and values, unless they are None.
Attention = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]


class Chain:
    """For an exported head, which has its own output rows. `embed` takes tokens [T].

    As in our decoder, the weights count as frozen, so that the kernels overlap by PDL.
    """

    @torch.no_grad()
    def __init__(
        self, head: Drafter, embed: Embed, attention: Attention, max_tokens: int, max_requests: int
    ) -> None:
        like = head.like()
        model: Any = SimpleNamespace(device=like.device, dtype=like.dtype, image_count=0)
        self.head = head = head.for_decoding(model)
        head.drafting_output(0)  # quantized now, and so counted with the weights
        self._embed: Embed = lambda tokens: embed(tokens[0])[None]
        self._attention = attention
        # vLLM gives each layer once, from the lowest up.
        self._order = [sorted(set(head.layers)).index(layer) for layer in head.layers]
        width = (len(head.layers) + 1) * head.base.hidden_size
        self._features = like.new_zeros(max_tokens, width)
        # Token ids are widened, since the n-grams' hash would overflow in the engine's int32.
        self._tokens = like.new_zeros(max_tokens, dtype=torch.int64)
        state, _ = self._begin(self._tokens[:1], self._tokens[:1])
        self._state = tuple(x.new_zeros(1, max_requests, *x.shape[2:]) for x in state)

    def read(self, tokens: Tensor, final: Tensor, by_layer: Sequence[Tensor]) -> None:
        """The base model's tokens [T], final hidden states, and inputs to the head's layers."""
        parts = [*(by_layer[index] for index in self._order), final]
        torch.cat(parts, dim=-1, out=self._features[: len(final)])
        if self.head.uses_token_ids:
            self._tokens[: len(tokens)] = tokens

    @FROZEN_WEIGHTS.on()
    def begin(self, next_tokens: Tensor, positions: Tensor, last: Tensor) -> Tensor:
        """Vectors [T, E] to draft from. `last` has the index of each request's last accepted token.

        The keys and values of rejected tokens are cached too, where the next step overwrites them.
        """
        next_tokens = next_tokens.long()
        state, context = self._begin(next_tokens, positions)
        keys, values = [x.transpose(1, 2).flatten(2)[0] for x in context or ()] or (None, None)
        state, vectors = self._step(state, next_tokens, 0, keys, values)
        last = last[None, : len(next_tokens)]  # a request has at least one token
        ops.gather_nodes(state, last, self._kept(last.shape[1]))
        return vectors

    @FROZEN_WEIGHTS.on()
    def step(self, tokens: Tensor) -> Tensor:
        """Vectors [B, E], after each request's latest draft. Nothing is cached."""
        kept = self._kept(len(tokens))
        state, vectors = self._step(kept, tokens.long(), 1, None, None)
        for old, new in zip(kept, state, strict=True):
            if new is not old:
                old.copy_(new)
        return vectors

    @FROZEN_WEIGHTS.on()
    def top_tokens(self, vectors: Tensor) -> Tensor:
        return top_tokens(self.head, vectors[None], 1, None, 0)[1].flatten()

    @FROZEN_WEIGHTS.on()
    def logits(self, vectors: Tensor) -> Tensor:
        """Over the base model's whole vocabulary, for an engine that samples its drafts."""
        head = self.head
        logits = ops.linear(vectors, head.drafting_output(0))
        if head.frozen_bias is not None:
            logits = (logits + head.frozen_bias).to(vectors.dtype)
        if head.token_ids is None:
            return logits
        whole = logits.new_full((len(logits), head.base.vocab_size), -torch.inf)
        return whole.index_copy_(1, head.token_ids, logits)

    def _kept(self, requests: int) -> State:
        return tuple(x[:, :requests] for x in self._state)

    def _begin(self, next_tokens: Tensor, positions: Tensor) -> tuple[State, Any]:
        """With no cache, the context is the new keys and values alone."""
        features, tokens = (x[None, : len(positions)] for x in (self._features, self._tokens))
        rest = next_tokens[None], positions[None]
        return call_begin(self.head, self._embed, features, tokens, *rest)

    def _step(
        self, state: State, tokens: Tensor, depth: int, keys: Tensor | None, values: Tensor | None
    ) -> tuple[State, Tensor]:
        attend = partial(self._attend, keys, values)
        state, vectors = call_step(self.head, self._embed, state, tokens[None], depth, attend)
        return state, vectors[0]

    def _attend(self, keys: Tensor | None, values: Tensor | None, queries: Tensor) -> Tensor:
        return self._attention(queries.flatten(2)[0], keys, values).view(queries.shape)
