"""Loading a base model, its tokenizer and its generation settings from a folder or the Hub."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from drafthead.errors import InputError
from drafthead.kernels.quantization import MODEL_QUANTS
from drafthead.kernels.warmup import background_warmup
from drafthead.memory import explain_oom
from drafthead.models.base import BaseModel, ModelSpec
from drafthead.models.chat.images import ImageChat, Images, ImageSource
from drafthead.models.chat.tokenizer import Chat
from drafthead.models.hardware import device_of, named_dtype, pick_device, pick_dtype
from drafthead.models.loading.config import (
    context_length,
    family_of,
)
from drafthead.models.loading.files import ModelFiles, find_model
from drafthead.models.loading.generation_config import parse_generation_config, stored_settings
from drafthead.models.loading.resolve import cached_folder, canonical_name
from drafthead.models.loading.tokenizer import find_tokenizer
from drafthead.models.native.cogvlm import CogVLM
from drafthead.models.native.experts import ExpertsSpec
from drafthead.models.native.families import FAMILIES, Family
from drafthead.models.native.model import NativeModel
from drafthead.models.native.reading import read_family, text_settings

log = logging.getLogger(__name__)

DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True)
class Pretrained:
    model: BaseModel
    chat: Chat
    folder: Path | None  # a model object may have none
    repetition_penalty: float  # the generation config's
    files: ModelFiles | None = None  # unless it is a model object

    def with_template_kwargs(self, kwargs: Mapping[str, Any] | None) -> "Pretrained":
        return replace(self, chat=self.chat.with_options(chat_template_kwargs=kwargs))


@explain_oom("loading")
def load_pretrained(
    name: "str | os.PathLike[str] | torch.nn.Module",
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    *,
    quant: str | None = None,
    tokenizer: Any = None,
    images: ImageSource | None = None,
    device_map: str | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> Pretrained:
    """`name` is a folder, a Hub name, or a model of transformers or peft. See docs/models.md."""
    if quant not in (None, *MODEL_QUANTS):
        raise InputError(f"quant must be int8, int4, fp8 or w8a8, not {quant!r}.")
    if device_map not in (None, *DEVICE_MAPS):
        raise InputError(f"device_map must be one of {', '.join(DEVICE_MAPS)}, not {device_map!r}.")
    if isinstance(name, torch.nn.Module):
        if quant or device_map or images is not None:
            raise InputError("quant, device_map and images need a checkpoint, not a model object.")
        base = _from_module(name, dtype, device, tokenizer)
    else:
        device = pick_device(device)
        dtype = pick_dtype(dtype, device)
        with background_warmup(device):
            base = _from_checkpoint(name, dtype, device, quant, tokenizer, images, device_map)
    if base.model.device.type == "cuda" and (reason := base.model.why_not_captured):
        log.warning("%s runs without CUDA graphs, and slowly: %s.", base.model.spec.name, reason)
    return base.with_template_kwargs(chat_template_kwargs)


def _from_checkpoint(
    name: str | os.PathLike[str],
    dtype: torch.dtype,
    device: torch.device,
    quant: str | None,
    tokenizer: Any,
    images: ImageSource | None,
    device_map: str | None,
) -> Pretrained:
    files = find_model(name)
    name, model_type, family = files.name, family_of(files.raw), _native_family(files)
    if images is not None and model_type != "cogvlm":
        raise InputError(f"Only CogVLM takes images, and {name} is of the type {model_type!r}.")
    if device_map and family and not family.in_transformers:
        raise InputError(f"device_map needs a model type of transformers, not {model_type}.")

    model: BaseModel
    if family and not device_map:
        _, tokenizer = _config_and_tokenizer(files, family, tokenizer)
        config, tensors, fingerprint = read_family(files, family, dtype)
        args = name, family, config, tensors, dtype, device, quant, fingerprint
        model = CogVLM(*args, images=images) if model_type == "cogvlm" else NativeModel(*args)
    elif quant:
        dense = (kind for kind, f in FAMILIES.items() if type(f.feed_forward) is not ExpertsSpec)
        raise InputError(f"quant works on one device, for the model types {', '.join(dense)}.")
    else:
        from drafthead.models.hf.load import load_adapter

        model = load_adapter(files, dtype, device, device_map)
        tokenizer = _tokenizer(files, tokenizer)
    base = _with_chat(model, tokenizer, files.folder, stored_settings(files.folder, files.raw))
    return replace(base, files=files)


def load_chat(
    name: str | os.PathLike[str], tokenizer: Any = None, images: ImageSource | None = None
) -> tuple[Chat, int]:
    """The `chat` and the context length that `load_pretrained` gives, without the weights."""
    files = find_model(name, weights=False)
    if family := _native_family(files):
        config, tokenizer = _config_and_tokenizer(files, family, tokenizer)
    else:
        config = files.config().get_text_config(decoder=True)
        tokenizer = _tokenizer(files, tokenizer)
    stop_ids, _ = parse_generation_config(files.name, stored_settings(files.folder, files.raw))
    chat = Chat(tokenizer, stop_ids)
    if family_of(files.raw) == "cogvlm":
        spec = ModelSpec(files.name, None, config.hidden_size, config.vocab_size)
        chat = ImageChat(tokenizer, stop_ids, Images({} if images is None else images, spec))
    return chat, context_length(config)


def _native_family(files: ModelFiles) -> Family | None:
    return FAMILIES.get(str(family_of(text_settings(files))))


def _config_and_tokenizer(files: ModelFiles, family: Family, tokenizer: Any) -> tuple[Any, Any]:
    config = family.read_config(files.name, text_settings(files))
    # Given no config, transformers would look for Jais's or CogVLM's own code.
    return config, _tokenizer(files, tokenizer, None if family.in_transformers else config)


def _tokenizer(files: ModelFiles, given: Any, config: Any = None) -> Any:
    if files.lora and config is None:  # its folder has no config to name the tokenizer's class
        config = files.config()
    return find_tokenizer(given, files.tokenizer_folder, files.name, config)


def _from_module(held: Any, dtype: Any, device: Any, tokenizer: Any) -> Pretrained:
    """A model object stays where it is, and keeps its dtype."""
    from transformers import PreTrainedModel

    from drafthead.models.hf.load import adapt
    from drafthead.models.hf.lora import is_peft_model

    module = held.get_base_model() if is_peft_model(held) else held
    if not isinstance(module, PreTrainedModel) or not module.can_generate():
        raise InputError(f"{type(module).__name__} is not a causal language model of transformers.")
    name = canonical_name(module.name_or_path or "") or type(module).__name__
    own_dtype = named_dtype(module.dtype)
    if dtype not in (None, "auto") and named_dtype(dtype) != own_dtype:
        raise InputError(f"The model object has {module.dtype}, so leave out dtype or convert it.")
    own = pick_device(device_of(module))
    is_sharded = len(set(getattr(module, "hf_device_map", {}).values())) > 1
    chosen = own if device in (None, "auto") else pick_device(device)
    if chosen != own and not is_sharded:
        raise InputError(f"The model object is on {own}, so leave out device or move it.")

    folder = None
    if module.name_or_path:
        folder = Path(name) if Path(name).is_dir() else cached_folder(name)
    tokenizer = find_tokenizer(tokenizer, folder, name)
    generation: Any = module.generation_config
    return _with_chat(adapt(name, held, folder, chosen), tokenizer, folder, generation.to_dict())


def _with_chat(
    model: BaseModel, tokenizer: Any, folder: Path | None, settings: Mapping[str, Any]
) -> Pretrained:
    stop_ids, repetition_penalty = parse_generation_config(model.spec.name, settings)
    chat = Chat(tokenizer, stop_ids)
    if isinstance(model, CogVLM):
        chat = ImageChat(tokenizer, stop_ids, model.images)
    return Pretrained(model, chat, folder, repetition_penalty)
