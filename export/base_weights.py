"""A base model's files as an export reads them: a checked config, and its tensors."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.models.loading.config import family_of
from drafthead.models.loading.files import ModelFiles, find_model
from drafthead.models.loading.weights import OUTPUT, read_weights
from drafthead.models.native.families import EXPORTABLE
from drafthead.models.native.reading import read_family, text_settings

EMBEDDING = "model.embed_tokens.weight"


@dataclass(frozen=True)
class BaseCheckpoint:
    files: ModelFiles
    family: str
    config: Any  # a transformers config, which has the sizes under Llama's names
    tensors: Mapping[str, Tensor]  # with no OUTPUT if it is tied
    fingerprint: str

    @property
    def name(self) -> str:
        return self.files.name

    @property
    def folder(self) -> Path:
        return self.files.folder

    @property
    def embedding(self) -> Tensor:
        return self.tensors[EXPORTABLE[self.family].embedding]

    @property
    def output(self) -> Tensor:
        return self.tensors.get(OUTPUT, self.embedding)

    @property
    def dtype(self) -> torch.dtype:
        stored = self.embedding.dtype
        return stored if stored in (torch.float16, torch.bfloat16) else torch.float32

    def has_bias(self, block: str) -> bool:
        return any(f".{block}." in name and name.endswith(".bias") for name in self.tensors)

    def on_meta(self) -> "BaseCheckpoint":
        """The same on the meta device, to get an export's shapes before computing it."""
        return replace(self, tensors={name: t.to("meta") for name, t in self.tensors.items()})


def read_checkpoint(
    source: str | os.PathLike[str], families: tuple[str, ...], dtype: torch.dtype | None = None
) -> BaseCheckpoint:
    """A LoRA is merged, and quantized weights are dequantized, in `dtype` or the model's own."""
    files = replace(find_model(source), name=str(source))
    family = family_of(text_settings(files))
    if family not in families:
        raise InputError(
            f"{source} has the model_type {family!r}; this format takes {', '.join(families)}."
        )
    return BaseCheckpoint(files, family, *read_family(files, EXPORTABLE[family], dtype))


def read_verifier(source: str) -> tuple[dict[str, Any], Tensor]:
    """For an engine that loads the base model itself: that model's config, and its embedding.

    In a vision model's config, the keys of its language model are moved to the top.
    """
    files = find_model(source)
    if files.lora:
        raise InputError(
            f"{source} is a LoRA, which vLLM cannot load as a base model; set model.name= to the "
            "checkpoint that will be served, such as the merged one."
        )
    config, weights = dict(files.raw), read_weights(files.folder)
    embedding = weights.get(EMBEDDING)
    if "text_config" in config:
        text = files.config().get_text_config(decoder=True)
        config |= {key: value for key, value in text.to_dict().items() if key != "architectures"}
        for name, table in weights.items():  # each vision model has its own prefix
            if name.endswith("embed_tokens.weight") and len(table) >= text.vocab_size:
                embedding = table[: text.vocab_size]
    if embedding is None and config.get("tie_word_embeddings"):
        embedding = weights.get(OUTPUT)
    if embedding is None or embedding.itemsize == 1:
        raise InputError(f"{source} lacks the tensor {EMBEDDING}, which vLLM needs unquantized.")
    return config, embedding


def read_output(source: str, embedding: Tensor) -> Tensor:
    """That model's output matrix, which is its `embedding` if it stores none."""
    weights = read_weights(find_model(source).folder)
    stored = [name for name in weights if "lm_head." in name]
    if not stored:
        return embedding
    if len(stored) > 1 or not stored[0].endswith(OUTPUT):
        raise InputError(f"{source} has {max(stored)}; this export needs a plain {OUTPUT} alone.")
    return weights[stored[0]]
