"""Two drafters of kinds that the package does not ship, written with its public names alone."""

import torch
from torch import nn

from drafthead import Drafter
from drafthead.nn import (
    KVCache,
    Linear,
    RMSNorm,
    SwiGLU,
    apply_rope,
    attention,
    causal_span,
    store_kv,
)

HEADS, THETA = 2, 10_000.0


def heads(x):
    return x.unflatten(-1, (HEADS, -1))


class Block(Drafter):
    """Drafts all depths in one pass, from the root and a learned mask token for each later depth.

    The block's positions attend to the text and to each other. It has no `step`.
    """

    layers = (1,)

    def __init__(self, base, *, size, depth, draft_vocab_size=None):
        super().__init__(base, size=size, depth=depth, draft_vocab_size=draft_vocab_size)
        hidden = base.hidden_size
        self.max_depth, self.head_size = size, hidden // HEADS
        self.masks = nn.Parameter(0.1 * torch.randn(size - 1, hidden))
        self.fc, self.norm = Linear(2 * hidden, hidden), RMSNorm(hidden)
        self.q, self.out = (
            nn.ModuleList(Linear(hidden, hidden) for _ in range(depth)) for _ in "qo"
        )
        self.kv = nn.ModuleList(Linear(hidden, 2 * hidden) for _ in range(depth))
        self.lm_head = Linear(hidden, self.vocab_size)

    def new_cache(self, batch, slots):
        return KVCache.empty(len(self.kv), HEADS, self.head_size, batch, slots, self.masks)

    def _keys_and_values(self, layer, x, positions):
        keys, values = self.kv[layer](x).chunk(2, -1)
        return apply_rope(heads(keys), positions, THETA), heads(values)

    def begin(self, features, next_embeddings, positions, cache):
        text = self.norm(self.fc(features))
        context = [
            store_kv(*self._keys_and_values(layer, text, positions), positions, cache, layer)
            for layer in range(len(self.kv))
        ]
        return (positions, *causal_span(positions, cache)), context

    def _block(self, embed, roots):
        """[B, R, size, H]"""
        (batch, count), size = roots.tokens.shape, self.max_depth
        first = embed(roots.tokens)[:, :, None]
        x = torch.cat([first, self.masks.to(first.dtype).expand(batch, count, -1, -1)], 2).flatten(
            1, 2
        )
        positions, *span = (part[..., None].expand(-1, -1, size).flatten(1) for part in roots.state)
        positions = positions + 1 + torch.arange(size, device=x.device).repeat(count)
        for layer, context in enumerate(roots.context):
            normed = self.norm(x)
            q = apply_rope(heads(self.q[layer](normed)), positions, THETA)
            block = torch.stack(self._keys_and_values(layer, normed, positions), 2)
            own = block.unflatten(1, (count, 1, size)).expand(-1, -1, size, -1, -1, -1, -1)
            attended = attention(q, context, span, own.flatten(1, 2))
            x = self.out[layer](attended.flatten(2), residual=x)
        return self.norm(x).unflatten(1, (count, size))

    def propose_candidates(self, embed, roots, search):
        for vectors in self._block(embed, roots).unbind(2)[: search.depth]:
            search.extend(*search.top_tokens(vectors))

    def unroll_for_training(self, embed, roots, tokens):
        return self._block(embed, roots).unbind(2)[: tokens.shape[2]]

    def output(self, depth):
        return self.lm_head.weight


class Layer(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.qkv, self.out = (
            RMSNorm(width),
            Linear(width, 3 * width),
            Linear(width, width),
        )
        self.mlp_norm, self.mlp = RMSNorm(width), SwiGLU(width, 2 * width)

    def project(self, x, positions):
        q, k, v = map(heads, self.qkv(self.norm(x)).chunk(3, -1))
        return apply_rope(q, positions, THETA), apply_rope(k, positions, THETA), v

    def finish(self, x, attended):
        return self.mlp(self.out(attended.flatten(2), residual=x), self.mlp_norm)


class LanguageModel(Drafter):
    """A transformer that reads token ids alone, with its own embedding and a cache per layer."""

    uses_token_ids = True

    def __init__(self, base, *, width, depth, draft_vocab_size=None):
        super().__init__(base, width=width, depth=depth, draft_vocab_size=draft_vocab_size)
        self.embedding, self.head_size = nn.Embedding(base.vocab_size, width), width // HEADS
        self.blocks = nn.ModuleList(Layer(width) for _ in range(depth))
        self.norm, self.lm_head = RMSNorm(width), Linear(width, self.vocab_size)

    def new_cache(self, batch, slots):
        like = self.lm_head.weight
        return KVCache.empty(len(self.blocks), HEADS, self.head_size, batch, slots, like)

    def begin(self, features, next_embeddings, positions, cache, *, tokens, next_tokens):
        x, span = self.embedding(tokens).to(features.dtype), causal_span(positions, cache)
        context = []
        for layer, block in enumerate(self.blocks):
            q, k, v = block.project(x, positions)
            context.append(store_kv(k, v, positions, cache, layer))
            x = block.finish(x, attention(q, context[layer], span))
        paths = [k.new_empty(*k.shape[:2], 0, 2, *k.shape[2:])] * len(self.blocks)
        return (positions, *span, *paths), context

    def step(self, state, embeddings, depth, context, *, tokens):
        positions, end, first, *paths = state
        x = self.embedding(tokens).to(embeddings.dtype)
        for layer, block in enumerate(self.blocks):
            q, k, v = block.project(x, positions + 1 + depth)
            paths[layer] = torch.cat([paths[layer], torch.stack([k, v], 2)[:, :, None]], 2)
            x = block.finish(x, attention(q, context[layer], (end, first), paths[layer]))
        return (positions, end, first, *paths), self.norm(x)

    def output(self, depth):
        return self.lm_head.weight
