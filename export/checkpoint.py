"""A base model's files as an export reads them: a checked config, and memory-mapped tensors."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.files import read_json_object
from drafthead.models.loading.config import family_of, require_unquantized
from drafthead.models.loading.resolve import find_folder
from drafthead.models.loading.weights import OUTPUT, read_weights
from drafthead.models.native.families import EXPORTABLE


@dataclass(frozen=True)
class BaseCheckpoint:
    name: str
    folder: Path
    family: str
    config: Any  # a transformers config, which has the sizes under Llama's names
    tensors: Mapping[str, Tensor]  # with no OUTPUT if it is tied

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


def read_checkpoint(source: str | os.PathLike[str], families: tuple[str, ...]) -> BaseCheckpoint:
    folder, name = find_folder(source, "model"), str(source)
    raw = read_json_object(folder / "config.json")
    family = family_of(raw)
    if family not in families:
        raise InputError(
            f"{name} has the model_type {family!r}; this format takes {', '.join(families)}."
        )
    require_unquantized(name, raw)
    config = EXPORTABLE[family].read_config(name, raw)
    tensors = EXPORTABLE[family].checked(name, config, read_weights(folder))
    return BaseCheckpoint(name, folder, family, config, tensors)
