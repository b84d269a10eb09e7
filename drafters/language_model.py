"""A smaller language model as the drafter, with no training (Leviathan et al., 2023).

It ignores the base model's features. `begin` runs it over the verified text up to the roots, which
gives their children's logits. Each further depth is one pass over the frontier, whose keys and
values go into spare cache slots after the text, and a node attends to the text and its ancestors.
"""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.drafters.base import Drafter
from drafthead.drafters.search import State
from drafthead.errors import InputError
from drafthead.kernels.structs import KVSpan
from drafthead.models.base import BaseModel, ModelSpec
from drafthead.models.cache import KVCache, KVState
from drafthead.models.loading.files import find_model
from drafthead.models.loading.pretrained import Pretrained, load_chat, load_pretrained
from drafthead.models.native.attention import Attention
from drafthead.models.native.model import NativeModel

CAUSAL = ("ForCausalLM", "LMHeadModel")
DEPTH = 16
NODE_SLOTS = DEPTH * 64  # for every frontier of the widest tree


def is_language_model(config: Mapping[str, Any]) -> bool:
    """Of a config.json. A published head may have a model's type, but not its architecture."""
    names = config.get("architectures")
    return isinstance(names, list) and any(str(name).endswith(CAUSAL) for name in names)


@dataclass
class Context:
    cache: KVCache
    text_slots: int
    node_slots: int = 0  # that the current draft has used


class LanguageModelDrafter(Drafter):
    """It names the model, which `for_decoding` loads with the base model's device and dtype."""

    is_stored, uses_token_ids = False, True
    max_depth, usual_depth = DEPTH, 4
    model: NativeModel
    _target: BaseModel
    lm_head: Tensor

    def __init__(self, name: str):
        super().__init__(ModelSpec(None, None, hidden_size=0, vocab_size=0), name=name)
        self.name = name

    def count_parameters(self) -> int:
        """By its config, since the files may hold scales, packed weights or a tied matrix twice."""
        from transformers import AutoModelForCausalLM

        config = find_model(self.name, weights=False).config()
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config).num_parameters()

    def check_base(self, base: Pretrained, allow_other_base: bool) -> None:
        """Either may have added tokens that the other lacks."""
        own, theirs = load_chat(self.name)[0].tokenizer, base.chat.tokenizer
        ids = theirs.get_vocab()
        for token, index in own.get_vocab().items():
            if ids.get(token) != index and index not in own.added_tokens_decoder:
                raise InputError(
                    f"{self.name} cannot draft for {base.model.spec.name}, whose vocabulary "
                    f"differs: its token {index} is not {token!r}."
                )

    def for_decoding(self, model: BaseModel) -> Drafter:
        if self.is_frozen and self._target is model:
            return self
        own = load_pretrained(self.name, model.dtype, model.device).model
        if type(own) is not NativeModel or any(type(x.mixer) is not Attention for x in own.layers):
            raise InputError(
                f"{self.name} cannot draft: only a native family with plain attention can, such "
                "as Llama, Mistral, Qwen or SmolLM."
            )
        head = copy.copy(self)
        head.model, head._target, head.base, head.is_frozen = own, model, model.spec, True
        head.vocab_size = min(own.spec.vocab_size, model.spec.vocab_size)  # either may be padded
        head.lm_head = own.output.weight[: head.vocab_size]
        head._quantize_outputs_for(model)
        return head

    def new_cache(self, batch: int, slots: int) -> KVCache:
        return self.model.new_cache(batch, slots + NODE_SLOTS)

    def begin(  # type: ignore[override]
        self,
        features: Tensor,
        next_embeddings: Tensor,
        positions: Tensor,
        cache: KVCache | None,
        *,
        tokens: Tensor,
        next_tokens: Tensor,
    ) -> tuple[State, Context]:
        """A state is the root's hidden state, the cache slots of its text, and a node's path."""
        if cache is None:  # packed texts, in which each root is the next token
            context = Context(self.model.new_cache(*tokens.shape), tokens.shape[1])
            span = KVSpan.causal(positions)
            hidden = self._forward(tokens, positions, context.cache, span).roll(-1, 1)
            end, first = (span.end + 1).clamp(max=context.text_slots), span.first
        else:
            context = Context(cache, cache.data.shape[4] - NODE_SLOTS)
            slots = cache.next_slots(tokens.shape[1] + 1)
            text = torch.cat([tokens[:, :1], next_tokens], dim=1)
            hidden = self._forward(text, slots, cache, KVSpan(slots + 1))[:, 1:]
            end, first = positions + 2, torch.zeros_like(positions)
        assert first is not None
        return (hidden, end, first, end.new_empty(*end.shape, 0, dtype=torch.int32)), context

    def step(  # type: ignore[override]
        self, state: State, embeddings: Tensor, depth: int, context: Context, *, tokens: Tensor
    ) -> tuple[State, Tensor]:
        hidden, end, first, path = state
        if depth == 0:
            context.node_slots = 0
            return state, hidden
        cache = _reserve(context, tokens.shape[1])
        path = torch.cat([path, cache.next_slots(tokens.shape[1])[..., None].int()], dim=2)
        ancestors = F.pad(path, ((8 if depth <= 8 else DEPTH) - depth, 0), value=-1)
        positions = end - first + (depth - 1)
        hidden = self._forward(tokens, positions, cache, KVSpan(end, first, ancestors))
        return (hidden, end, first, path), hidden

    def _forward(self, tokens: Tensor, positions: Tensor, cache: KVCache, span: KVSpan) -> Tensor:
        if self.vocab_size < self.base.vocab_size:
            tokens = tokens.where(tokens < self.vocab_size, 0)
        return self.model.forward_span(tokens, positions, cache, span)[0]

    def output(self, depth: int) -> Tensor:
        return self.lm_head

    def save_pretrained(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{self.name} is a language model, and has no head's files to write.")

    push_to_hub = save_pretrained


def _reserve(context: Context, nodes: int) -> KVCache:
    """The cache, set to write so many nodes after the earlier ones. That of packed texts grows."""
    start = context.text_slots + context.node_slots
    context.node_slots += nodes
    if (lacking := start + nodes - context.cache.data.shape[4]) > 0:
        grown = F.pad(context.cache.data, (0, 0, 0, lacking + NODE_SLOTS))
        context.cache = replace(context.cache, states=(KVState(grown),))
    return replace(context.cache, lengths=torch.full_like(context.cache.lengths, start))
