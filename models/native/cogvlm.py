"""CogVLM's language model: Llama with a second set of matrices for the tokens of an image."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels import ops
from drafthead.kernels.structs import KVSpan
from drafthead.models.cache import KVCache
from drafthead.models.chat.images import Images, ImageSource
from drafthead.models.native.llama import Llama
from drafthead.models.native.model import Block, Loader


def _parts(expert: str) -> tuple[list[str], list[str], list[str], list[str]]:
    attention, mlp = f"self_attn.{expert}_expert", f"mlp.{expert}_mlp"
    gate_up = [f"{mlp}.gate_proj", f"{mlp}.up_proj"]
    return [f"{attention}_query_key_value"], [f"{attention}_dense"], gate_up, [f"{mlp}.down_proj"]


@dataclass(frozen=True)
class ShiftedCache(KVCache):
    shift: Tensor  # [B]: how far positions lag behind slots, since an image's patches share one

    def load(self, batch_slots: Tensor, other: KVCache) -> None:
        assert isinstance(other, ShiftedCache)
        super().load(batch_slots, other)
        self.shift.index_copy_(0, batch_slots, other.shift)

    def prefix(self, batch_slot: int, length: int) -> KVCache:
        cache = super().prefix(batch_slot, length)
        return ShiftedCache(cache.data, cache.lengths, self.shift[batch_slot, None].clone())

    def clear(self) -> None:
        super().clear()
        self.shift.zero_()


class CogVLM(Llama):
    """Only a prompt has images, so a tree goes through the language expert alone."""

    family, parts = "cogvlm", _parts("language")

    def _load(self, config: Any, load: Loader) -> None:
        super()._load(config, load)
        self._loader, self.images = load, Images({}, self.spec)

    def take_images(self, source: ImageSource) -> None:
        """The vision expert is half of the weights, so it is loaded only now."""
        self.images = Images(source, self.spec)
        self.image_count, self.can_capture_prefill = len(self.images.features), False
        self.prefill_chunk = None  # a token's expert and position depend on its whole image
        places = (f"model.layers.{index}" for index in range(self.layer_count))
        self.vision = [self._loader.layer(at, self.eps, *_parts("vision")) for at in places]

    def embed(self, tokens: Tensor) -> Tensor:
        """A head reads an image as token 0, which holds its place in CogVLM's own input."""
        return super().embed(tokens * (tokens < self.spec.vocab_size))

    def _cache(self, layers: int, batch: int, slots: int) -> KVCache:
        cache = super()._cache(layers, batch, slots)
        return ShiftedCache(cache.data, cache.lengths, torch.zeros_like(cache.lengths))

    def _begin(
        self, tokens: Tensor, positions: Tensor, cache: KVCache, visible: KVSpan, is_tree: bool
    ) -> tuple[Tensor, Block]:
        assert isinstance(cache, ShiftedCache)
        if is_tree or not self.image_count:
            return super()._begin(tokens, positions - cache.shift[:, None], cache, visible, is_tree)

        image = tokens >= self.spec.vocab_size
        vision = image & F.pad(image[:, 1:], (0, 1))  # all of an image but its end marker
        lags = (vision & F.pad(vision, (2, 0))[:, :-2] & F.pad(vision, (1, 0))[:, :-1]).cumsum(1)
        starts = torch.arange(tokens.shape[1], device=tokens.device) - positions
        lags = lags - lags.gather(1, starts)  # in each sequence of a packed row
        cache.shift.copy_(lags[:, -1])
        turn, slots = partial(self.rope.turn, positions - lags), cache.next_slots(tokens.shape[1])
        experts = [
            (layers, mask.nonzero(as_tuple=True))
            for layers, mask in ((self.layers, ~vision), (self.vision, vision))
            if mask.any()
        ]

        def block(index: int, x: Tensor, kv: Tensor) -> Tensor:
            qkv = x.new_empty(*tokens.shape, (self.heads + 2 * self.kv_heads) * self.head_size)
            for layers, own in experts:
                layer = layers[index]
                qkv[own] = ops.linear(x[own], *layer.qkv, norm=layer.attention_norm)
            q = self._turn_and_cache(qkv, turn, slots, kv)
            seen, out = ops.tree_attention(q, kv[0], kv[1], visible), torch.empty_like(x)
            for layers, own in experts:
                out[own], _ = self._after_attention(layers[index], x[own], seen[own])
            return out

        embeddings = self.embed(tokens)
        self.images.fill(embeddings, tokens)
        return embeddings, block
