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
from drafthead.models.layer_weights import LayerWeights
from drafthead.models.loading.files import find_model
from drafthead.models.loading.pretrained import Pretrained, load_chat, load_pretrained
from drafthead.models.native.attention import Attention
from drafthead.models.native.model import NativeModel
from drafthead.models.workload import Workload

CAUSAL = ("ForCausalLM", "LMHeadModel")
DEPTH = 16
SHORT_PATH = 8  # attention lists so many slots for a node's path, until it needs DEPTH
GROWTH = 1024  # slots that the cache of packed texts gains beyond its need


def is_language_model(config: Mapping[str, Any]) -> bool:
    """Of a config.json. A published head may have a model's type, but not its architecture."""
    names = config.get("architectures")
    return isinstance(names, list) and any(str(name).endswith(CAUSAL) for name in names)


@dataclass
class Context:
    cache: KVCache
    packed_slots: int | None = None  # of packed texts, whose cache grows as the nodes need
    node_slots: int = 0  # that the current draft has used

    def reserve(self, nodes: int) -> tuple[KVCache, Tensor]:
        """The cache, set to write so many more nodes, and their slots.

        In decoding they fill the spare slots from the end, so none depends on the text's length.
        """
        self.node_slots += nodes
        data = self.cache.data
        start = data.shape[4] - self.node_slots
        if self.packed_slots is not None:
            if (lacking := self.packed_slots - start) > 0:
                grown = F.pad(data, (0, 0, 0, lacking + GROWTH))
                self.cache = replace(self.cache, states=(KVState(grown),))
            start = self.packed_slots + self.node_slots - nodes
        if start < 0:
            raise InputError("The tree builder expands more nodes than its width and depth allow.")
        slots = torch.arange(start, start + nodes, dtype=torch.int32, device=data.device)
        return replace(self.cache, lengths=torch.full_like(self.cache.lengths, start)), slots


class LanguageModelDrafter(Drafter):
    """It names the model, which `for_decoding` loads with the base model's device and dtype."""

    is_stored, uses_token_ids = False, True
    max_depth, usual_depth = DEPTH, 4
    model: NativeModel
    _target: BaseModel
    _checked: Any = None  # the last tokenizer that was found to agree with its own
    lm_head: Tensor

    def __init__(self, name: str):
        super().__init__(ModelSpec(None, None, hidden_size=0, vocab_size=0), name=name)
        self.name = name

    def count_parameters(self) -> int:
        """By its config, since the files may hold scales, packed weights or a tied matrix twice."""
        from transformers import AutoModelForCausalLM

        if self.is_frozen:
            return self._parameter_count
        config = find_model(self.name, weights=False).config()
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config).num_parameters()

    def check_base(self, base: Pretrained, allow_other_base: bool) -> None:
        """Either may have added tokens that the other lacks."""
        if base.chat.tokenizer is self._checked:
            return
        own, ids = load_chat(self.name)[0].tokenizer, base.chat.tokenizer.get_vocab()
        for token, index in own.get_vocab().items():
            if ids.get(token) != index and index not in own.added_tokens_decoder:
                raise InputError(
                    f"{self.name} cannot draft for {base.model.spec.name}, whose vocabulary "
                    f"differs: its token {index} is not {token!r}."
                )
        self._checked = base.chat.tokenizer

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
        head._parameter_count = self.count_parameters()
        head.model, head._target, head.base, head.is_frozen = own, model, model.spec, True
        head.vocab_size = min(own.spec.vocab_size, model.spec.vocab_size)  # either may be padded
        head.lm_head = own.output.weight[: head.vocab_size]
        head._quantize_outputs_for(model)
        return head

    def workloads(self, depth_share: float = 1.0) -> tuple[Workload, Workload]:
        """`begin` is the first depth's pass."""
        return Workload(0, LayerWeights(0)), Workload.of(self.model)

    def new_cache(self, batch: int, slots: int) -> KVCache:
        return self.model.new_cache(batch, slots)

    def spare_slots(self, width: int, depth: int) -> int:
        return width * (depth - 1)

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
        """A state is a node's hidden state and path, and its root's position and `KVSpan`."""
        path = positions.new_full((*positions.shape, SHORT_PATH), -1, dtype=torch.int32)
        if cache is None:  # packed texts, in which each root is the next token
            length = tokens.shape[1]
            context = Context(self.model.new_cache(*tokens.shape), length)
            end, first, *_ = span = KVSpan.causal(positions)
            assert first is not None
            hidden = self._forward(tokens, positions, context.cache, span).roll(-1, 1)
            return (hidden, path, positions + 1, (end + 1).clamp(max=length), first), context
        slots = cache.next_slots(tokens.shape[1] + 1)
        text, end = torch.cat([tokens[:, :1], next_tokens], dim=1), slots + 1
        hidden = self._forward(text, slots, cache, KVSpan(end))
        return (hidden[:, 1:], path, slots[:, 1:], end[:, 1:]), Context(cache)

    def step(  # type: ignore[override]
        self, state: State, embeddings: Tensor, depth: int, context: Context, *, tokens: Tensor
    ) -> tuple[State, Tensor]:
        hidden, path, root_position, end, *first = state
        if depth == 0:
            context.node_slots = 0
            return state, hidden
        cache, slots = context.reserve(tokens.shape[1])
        older = path[..., 1:]
        if depth == SHORT_PATH + 1:
            older = F.pad(path, (DEPTH - depth, 0), value=-1)
        path = torch.cat([older, slots[:, None].expand(len(tokens), -1, -1)], dim=2)
        span = KVSpan(end, first[0] if first else None, path)
        hidden = self._forward(tokens, root_position + depth, cache, span)
        return (hidden, path, *state[2:]), hidden

    def _forward(self, tokens: Tensor, positions: Tensor, cache: KVCache, span: KVSpan) -> Tensor:
        if self.vocab_size < self.base.vocab_size:
            tokens = tokens.where(tokens < self.vocab_size, 0)
        return self.model.forward_span(tokens, positions, cache, span)[0]

    def output(self, depth: int) -> Tensor:
        return self.lm_head

    def save_pretrained(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(f"{self.name} is a language model, and has no head's files to write.")

    push_to_hub = save_pretrained
