"""The interface of a base model, which native models and the adapter implement."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.kernels import ops
from drafthead.kernels.structs import Noise
from drafthead.models.cache import MAX_DEPTH, KVCache
from drafthead.models.layer_weights import LayerWeights


@dataclass(frozen=True)
class ModelSpec:
    """The identity and sizes of a base model. A head stores those of the model it was made for."""

    name: str | None
    fingerprint: str | None
    hidden_size: int
    vocab_size: int
    num_layers: int | None = None
    # For a drafter that copies the base model's layer
    heads: int | None = None
    kv_heads: int | None = None
    head_size: int | None = None
    mlp_size: int | None = None
    rope_theta: float | None = None

    def with_layer_of(self, other: "ModelSpec") -> "ModelSpec":
        """An imported head's layer may have other sizes and another RoPE than its base model's."""
        keys = ("heads", "kv_heads", "head_size", "mlp_size", "rope_theta")
        return replace(self, **{key: getattr(other, key) or getattr(self, key) for key in keys})


@dataclass(frozen=True)
class Projection:
    """The LM head: from final hidden states to logits."""

    weight: Tensor  # [V, H], with any scale of the logits folded in
    bias: Tensor | None = None
    cap: float | None = None  # soft-capping: `cap * tanh(logits / cap)`

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = ops.linear(hidden, self.weight, self.bias)
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap

    def best(self, hidden: Tensor, noise: Noise | None) -> Tensor:
        """The token [B, N] with the highest logit, or with `noise` the sampled one."""
        if self.bias is not None or self.cap is not None:
            return ops.top_tokens(self(hidden), 1, noise)[1][..., 0]
        return ops.top_tokens(hidden, 1, noise, weight=self.weight)[1][..., 0]

    def restricted_to(self, token_ids: Tensor | None) -> "Projection":
        if token_ids is None:
            return self
        bias = None if self.bias is None else self.bias[token_ids]
        return Projection(self.weight[token_ids], bias, self.cap)


class BaseModel(ABC):
    """A frozen causal language model."""

    spec: ModelSpec
    context_length: int
    output: Projection
    layer_weights: LayerWeights
    # The most tokens of one sequence in a prefill pass. With None, a prompt is prefilled whole,
    # from offset 0, and no cached prefix is reused.
    prefill_chunk: int | None
    quant: str | None = None
    embedding_table: Tensor | None = None  # [V, H], if `embed` only looks up its rows
    image_count = 0  # ids from vocab_size on stand for images; see chat/images.py
    # Whether a CUDA graph can capture a pass over a tree, and a prefill or training pass
    can_capture_step = can_capture_prefill = True
    why_not_captured: str | None = None  # if it cannot capture either
    why_not_invariant: str | None = None
    in_transformers = True  # whether transformers can run it, as a baseline
    module: Any = None  # the transformers model, if the adapter runs it

    @property
    def device(self) -> torch.device:
        return self.output.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.output.weight.dtype

    def run_eagerly(self, reason: str) -> None:
        self.can_capture_step = self.can_capture_prefill = False
        self.why_not_captured = reason

    @abstractmethod
    def embed(self, tokens: Tensor) -> Tensor: ...

    @abstractmethod
    def new_cache(self, batch: int, slots: int) -> KVCache: ...

    @abstractmethod
    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        cache: KVCache | None = None,
        tree_mask: Tensor | None = None,
        layers: Sequence[int] = (),
        max_depth: int = MAX_DEPTH,
    ) -> tuple[Tensor, Tensor]:
        """The hidden states after the final norm [B, N, H], and the features for a drafter.

        With no cache, each row packs one or more sequences, whose `positions` restart at 0.
        With a cache, each sequence continues from its `cache.lengths`, which the caller advances:
        - Without `tree_mask`, this is a causal prefill chunk, at `positions = lengths + arange(N)`.
        - With `tree_mask` [B, N, N], a node attends to the cache and to its ancestors, of which it
          has at most `max_depth`.

        The features are the inputs of `layers`, then the final states: [B, N, (layers + 1) * H].
        """


@torch.no_grad()
def check_no_overflow(model: BaseModel, prompt: Sequence[int], answer: Sequence[int]) -> None:
    """NaN logits give token 0, so an fp16 answer is recomputed up to its last 0 and checked."""
    if model.dtype != torch.float16 or 0 not in answer:
        return
    last = max(index for index, token in enumerate(answer) if token == 0)
    tokens = torch.tensor([[*prompt, *answer[:last]]], device=model.device)
    hidden, _ = model.forward(tokens, torch.arange(tokens.shape[1], device=model.device)[None])
    if not hidden[:, len(prompt) - 1 :].isfinite().all():
        raise InputError(
            f"{model.spec.name} overflows in float16, so set its dtype to bfloat16 or float32."
        )


def check_fits(made_for: ModelSpec, model: ModelSpec, allow_other_base: bool = False) -> None:
    """Refuse a head that was made for another model."""
    origin = made_for.name or "a model"
    for size in ("hidden_size", "vocab_size"):
        if getattr(made_for, size) != getattr(model, size):
            raise InputError(
                f"The head was made for {origin} with {size} {getattr(made_for, size)}, but "
                f"{model.name} has {getattr(model, size)}."
            )
    if made_for.num_layers not in (None, model.num_layers):
        raise InputError(
            f"The head was made for {origin} with {made_for.num_layers} layers, but {model.name} "
            f"has {model.num_layers}."
        )
    if made_for.fingerprint not in (None, model.fingerprint) and not allow_other_base:
        raise InputError(
            f"The head was made for {origin}, and the weights of {model.name} differ from that "
            "model's; set allow_other_base to true if it is a fine-tuned version."
        )
