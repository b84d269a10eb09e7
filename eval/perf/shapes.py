"""Base models of any shape with random weights, for timing."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import torch

from drafthead.errors import InputError, require_count
from drafthead.models.base import ModelSpec
from drafthead.models.loading.config import FULL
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
KEYS: tuple[str, ...] = (*SIZES, "model_type", "head_dim", "tie_word_embeddings")
KEYS += ("num_experts", "num_experts_per_tok", "moe_intermediate_size", "norm_topk_prob")
KEYS += ("linear_num_key_heads", "linear_num_value_heads")
MODEL_TYPES = ("llama", "qwen3", "qwen3_moe", "qwen3_5_text", "smollm3")


def random_model(
    shape: Mapping[str, Any], dtype: torch.dtype, device: torch.device, quant: str | None = None
) -> NativeModel:
    """`shape` has the keys of a config.json, by default a Llama's."""
    for key in SIZES:
        require_count(f"shape.{key}", shape.get(key))
    if shape["num_attention_heads"] % shape["num_key_value_heads"]:
        raise InputError("shape.num_attention_heads must be a multiple of num_key_value_heads.")
    raw: dict[str, Any] = {"model_type": "llama", "pad_token_id": None}
    raw |= {key: value for key, value in shape.items() if value is not None}
    if raw["model_type"] not in MODEL_TYPES:
        known = ", ".join(MODEL_TYPES)
        raise InputError(f"shape.model_type takes {known}; not {raw['model_type']!r}.")
    family = FAMILIES[raw["model_type"]]
    config = family.read_config("the shape", raw)
    if FULL not in (getattr(config, "layer_types", None) or [FULL]):
        raise InputError("shape.num_hidden_layers is too small to reach a layer of attention.")

    def random(size: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(size, dtype=dtype, device=device).normal_(float(len(size) == 1), 0.02)

    stack = cache(random)  # all layers copy the same experts, or they would be in memory twice
    tensors = {
        name: stack(size) if len(size) == 3 else random(size)
        for name, size in family.shapes(config, config.tie_word_embeddings).items()
    }
    return NativeModel("random weights", family, config, tensors, dtype, device, quant)


def layer_sizes(spec: ModelSpec) -> list[int]:
    """Query heads, KV heads, their size, and the MLP's. A random model has them all."""
    return [size or 0 for size in (spec.heads, spec.kv_heads, spec.head_size, spec.mlp_size)]
