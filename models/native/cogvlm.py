"""CogVLM's language model: Llama with a second expert in each block, for an image's tokens.

Only a prompt has images, so a tree goes through the language expert alone.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels import ops
from drafthead.models.cache import KVCache, MixerState
from drafthead.models.chat.images import Images, ImageSource
from drafthead.models.native.attention import Attention, AttentionMetadata
from drafthead.models.native.layer import FeedForward, ForwardPass, Layer, Mixer, Residual
from drafthead.models.native.loader import Loader
from drafthead.models.native.model import NativeModel


@dataclass(frozen=True)
class PositionShift(MixerState):
    """How far each sequence's positions lag behind its slots: an image's patches share one."""

    data: Tensor  # [B]

    def layer(self, index: int) -> Tensor:
        return self.data

    @property
    def nbytes(self) -> int:
        return self.data.nbytes

    def commit(self, lengths: Tensor, path: Tensor) -> None:
        """A tree holds no image, so the shift stays."""

    def load(self, batch_slots: Tensor, other: "PositionShift") -> None:
        self.data.index_copy_(0, batch_slots, other.data)

    def prefix(self, batch_slot: int, length: int) -> "PositionShift":
        return PositionShift(self.data[batch_slot, None].clone())

    def clear(self) -> None:
        self.data.zero_()


@dataclass
class ImagePass(ForwardPass):
    """A pass whose tokens may include images."""

    # For each expert with any tokens: 0 for language or 1 for vision, and those tokens' indices
    routes: tuple[tuple[int, tuple[Tensor, ...]], ...] = ()


@dataclass(frozen=True)
class TwoExpertAttention(Mixer):
    """Each token has its expert's projections, and all attend to one cache."""

    experts: tuple[Attention, Attention]

    def new_state(self, layers: int, batch: int, slots: int, like: Tensor) -> MixerState:
        return self.experts[0].new_state(layers, batch, slots, like)

    def metadata(self, inputs: ForwardPass) -> AttentionMetadata:
        if isinstance(inputs, ImagePass):
            return AttentionMetadata(inputs, inputs.span, slots=inputs.slots)
        return self.experts[0].metadata(inputs)

    def forward(self, stream: Residual, metadata: AttentionMetadata, state: Tensor) -> Residual:
        language, inputs, x = self.experts[0], metadata.inputs, stream.x
        if not isinstance(inputs, ImagePass):
            return language.forward(stream, metadata, state)
        width = (language.heads + 2 * language.kv_heads) * language.head_size
        qkv, out = x.new_empty(*x.shape[:2], width), torch.empty_like(x)
        for expert, own in inputs.routes:
            qkv[own] = self.experts[expert].qkv(Residual(x[own]))
        q = language.rope_and_cache(qkv, metadata, state)
        attended = ops.tree_attention(q, state[0], state[1], metadata.span)
        for expert, own in inputs.routes:
            out[own] = self.experts[expert].out(attended[own].flatten(1), residual=x[own]).x
        return Residual(out)


@dataclass(frozen=True)
class TwoExpertFeedForward(FeedForward):
    experts: tuple[FeedForward, FeedForward]

    def forward(self, stream: Residual, inputs: ForwardPass) -> Residual:
        if not isinstance(inputs, ImagePass):
            return self.experts[0].forward(stream, inputs)
        out = torch.empty_like(stream.x)
        for expert, own in inputs.routes:
            out[own] = self.experts[expert].forward(Residual(stream.x[own]), inputs).x
        return Residual(out)


class CogVLM(NativeModel):
    def __init__(self, *args: Any, images: ImageSource | None = None) -> None:
        self._has_vision = images is not None  # half of the weights, so loaded only if needed
        super().__init__(*args)
        self.images = Images({} if images is None else images, self.spec)
        self.image_count = len(self.images.features)
        if self._has_vision:
            self.can_capture_prefill = False
            self.prefill_chunk = None  # a token's expert and position depend on its whole image

    def _load_layer(self, loader: Loader, index: int) -> Layer:
        language: Any = super()._load_layer(loader, index)
        if not self._has_vision:
            return language
        attention, mlp = (block.load(loader, index) for block in loader.family.vision_blocks)
        return Layer(
            TwoExpertAttention((language.mixer, attention)),
            TwoExpertFeedForward((language.feed_forward, mlp)),
        )

    def embed(self, tokens: Tensor) -> Tensor:
        """A head sees an image as token 0, which is its placeholder in CogVLM's own input."""
        return super().embed(tokens * (tokens < self.spec.vocab_size))

    def new_cache(self, batch: int, slots: int, scratch: bool = False) -> KVCache:
        cache = super().new_cache(batch, slots, scratch)
        shift = PositionShift(torch.zeros_like(cache.lengths))
        return replace(cache, states=(*cache.states, shift))

    def _prepare(self, inputs: ForwardPass) -> ForwardPass:
        tokens, positions, cache = inputs.tokens, inputs.positions, inputs.cache
        shift = cache.states[-1].layer(0)
        if inputs.tree_mask is not None or not self.image_count:
            return replace(inputs, positions=positions - shift[:, None])

        image = tokens >= self.spec.vocab_size
        vision = image & F.pad(image[:, 1:], (0, 1))  # all of an image but its end marker
        lags = (vision & F.pad(vision, (2, 0))[:, :-2] & F.pad(vision, (1, 0))[:, :-1]).cumsum(1)
        starts = torch.arange(tokens.shape[1], device=tokens.device) - positions
        lags = lags - lags.gather(1, starts)  # within each sequence of a packed row
        shift.copy_(lags[:, -1])
        masks = enumerate((~vision, vision))
        routes = tuple((i, mask.nonzero(as_tuple=True)) for i, mask in masks if mask.any())
        return ImagePass(tokens, positions - lags, cache, inputs.span, None, routes)

    def _input_embeddings(self, inputs: ForwardPass) -> Tensor:
        embeddings = self.embed(inputs.tokens)
        if isinstance(inputs, ImagePass):
            self.images.fill(embeddings, inputs.tokens)
        return embeddings
