"""A model's files as the config and the tensors of a native family."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.models.loading.config import family_of
from drafthead.models.loading.files import ModelFiles
from drafthead.models.loading.weights import OUTPUT, fingerprint, read_weights
from drafthead.models.native.experts import STACKED
from drafthead.models.native.families import TEXT_FAMILIES, VISION_MODELS, Family


class Weights(NamedTuple):
    config: Any  # a transformers config, which has the sizes under Llama's names
    tensors: Mapping[str, Tensor]  # with no OUTPUT if it is tied
    fingerprint: str


def text_settings(files: ModelFiles) -> Mapping[str, Any]:
    """The config.json that the language model would have on its own."""
    if family_of(files.raw) not in VISION_MODELS:
        return files.raw
    text = files.config().get_text_config(decoder=True)
    settings = text.to_dict() | {"model_type": TEXT_FAMILIES.get(text.model_type, text.model_type)}
    if files.raw.get("tie_word_embeddings") is True:  # either config may be the one that says so
        settings["tie_word_embeddings"] = True
    if rope := settings.get("rope_parameters"):
        settings["rope_parameters"] = {k: v for k, v in rope.items() if not k.startswith("mrope")}
    return settings


def read_family(files: ModelFiles, family: Family, dtype: torch.dtype | None) -> Weights:
    """A plain checkpoint is mapped from disk. Any other is loaded on the host, in `dtype`."""
    name, config = files.name, family.read_config(files.name, text_settings(files))
    is_renamed = family_of(files.raw) in VISION_MODELS and not family.nested  # by transformers
    if not (files.lora or files.quantization or is_renamed):
        tensors = family.checked(name, config, read_weights(files.folder))
        return Weights(config, tensors, fingerprint(tensors))
    if not family.in_transformers:
        raise InputError(
            f"{name} is a LoRA or is quantized, which needs a model type of transformers, not "
            f"{family_of(files.raw)}."
        )
    from drafthead.models.hf.load import load_module

    module, identity = load_module(files, dtype or "auto", "cpu")
    state = module.get_decoder().state_dict(prefix="model.")
    state |= module.get_output_embeddings().state_dict(prefix="lm_head.")
    # transformers 5.17 keeps the scales of compressed-tensors after it has applied them.
    ends = ".weight", ".bias", ".A_log", ".dt_bias", *STACKED
    tensors = {key: t for key, t in state.items() if key.endswith(ends)}
    config.vocab_size = len(tensors[OUTPUT])  # a LoRA may add tokens, or untie the output
    config.tie_word_embeddings = tensors[OUTPUT].is_set_to(tensors[family.embedding])
    return Weights(config, family.checked(name, config, tensors), identity)
