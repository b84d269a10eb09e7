"""The files of a base model: a checkpoint, and perhaps a LoRA to merge into it."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drafthead.errors import InputError
from drafthead.files import read_json_object
from drafthead.models.loading.config import parsing_config
from drafthead.models.loading.resolve import (
    LORA_CONFIG,
    UnavailableError,
    canonical_name,
    find_folder,
)
from drafthead.models.loading.tokenizer import has_tokenizer
from drafthead.models.loading.weights import has_weights, is_there

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFiles:
    name: str  # which a head stores
    folder: Path  # of the checkpoint
    raw: Mapping[str, Any]  # its config.json
    lora: Path | None = None

    @property
    def quantization(self) -> Any:
        text = self.raw.get("text_config")
        inner = text.get("quantization_config") if isinstance(text, dict) else None
        return self.raw.get("quantization_config") or inner

    @property
    def tokenizer_folder(self) -> Path:
        """A fine-tune may have its own tokens or chat template."""
        return self.lora if self.lora and has_tokenizer(self.lora) else self.folder

    def config(self) -> Any:
        from transformers import CONFIG_MAPPING, AutoConfig

        if not isinstance(kind := self.raw.get("model_type"), str) or kind not in CONFIG_MAPPING:
            raise InputError(
                f"{self.name} has the model_type {kind!r}, which transformers does not know, and a "
                "checkpoint's own code is never run."
            )
        with parsing_config(self.name):
            return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)


def find_model(name: str | os.PathLike[str], weights: bool = True) -> ModelFiles:
    """`name` is a folder or a Hub name, of a checkpoint or of a LoRA that peft saved."""
    folder, lora = find_folder(name, "model", weights), None
    is_checkpoint = has_weights(folder)
    if is_there(folder / LORA_CONFIG):
        if is_checkpoint:
            log.warning(
                "%s also holds a LoRA, which is merged only from a folder of its own.", name
            )
        else:
            folder, lora = _base_of(folder / LORA_CONFIG, weights), folder
    return ModelFiles(canonical_name(name), folder, read_json_object(folder / "config.json"), lora)


def _base_of(path: Path, weights: bool) -> Path:
    settings = read_json_object(path)
    advice = f"base_model_name_or_path in {path}"
    if not (base := settings.get("base_model_name_or_path")):
        raise InputError(f"The LoRA names no base model, so set {advice}.")
    if settings.get("revision") not in (None, "main") and not Path(str(base)).is_dir():
        raise InputError(
            f"The LoRA is for the revision {settings['revision']} of {base}, so download that, "
            f"and set {advice} to its folder."
        )
    try:
        return find_folder(base, "LoRA's base model", weights)
    except UnavailableError as error:
        raise UnavailableError(f"{error} It is named by {advice}.") from error
