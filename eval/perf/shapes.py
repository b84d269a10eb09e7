"""Base models of any shape with random weights, for timing."""

from collections.abc import Mapping
from typing import Any

import torch

from drafthead.errors import InputError, first_line, require_count
from drafthead.models.base import ModelSpec
from drafthead.models.native.families import FAMILIES
from drafthead.models.native.model import NativeModel

SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)
KEYS = (*SIZES, "head_dim", "tie_word_embeddings")


def random_model(
    shape: Mapping[str, Any], dtype: torch.dtype, device: torch.device, quant: str | None = None
) -> NativeModel:
    """`shape` has the keys of a Llama's config.json."""
    from transformers import LlamaConfig

    for key in SIZES:
        require_count(f"shape.{key}", shape.get(key))
    if shape["num_attention_heads"] % shape["num_key_value_heads"]:
        raise InputError("shape.num_attention_heads must be a multiple of num_key_value_heads.")
    try:
        config = LlamaConfig(**{key: value for key, value in shape.items() if value is not None})
    except Exception as error:  # transformers' validation has no common base class
        raise InputError(f"The shape is not valid: {first_line(error)}.") from error
    tensors = {
        name: torch.empty(size, dtype=dtype, device=device).normal_(float(len(size) == 1), 0.02)
        for name, size in FAMILIES["llama"].shapes(config, config.tie_word_embeddings).items()
    }
    return NativeModel("random weights", FAMILIES["llama"], config, tensors, dtype, device, quant)


def layer_sizes(spec: ModelSpec) -> list[int]:
    """Query heads, KV heads, their size, and the MLP's. A random model has them all."""
    return [size or 0 for size in (spec.heads, spec.kv_heads, spec.head_size, spec.mlp_size)]
