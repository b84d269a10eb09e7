"""Loading a base model, its tokenizer and its generation settings from a folder or the Hub."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from drafthead.errors import InputError, first_line
from drafthead.files import read_json_object
from drafthead.kernels.graphs import start_early
from drafthead.kernels.quantized import LARGEST
from drafthead.memory import naming_memory
from drafthead.models.base import BaseModel, ModelSpec
from drafthead.models.chat import Chat
from drafthead.models.cogvlm import CogVLM
from drafthead.models.families import NOT_IN_TRANSFORMERS, family_of, read_config
from drafthead.models.finding import find_folder, find_tokenizer, lasting_name
from drafthead.models.generation import generation_fields, generation_of, stored_settings
from drafthead.models.hardware import named_dtype, pick_device, pick_dtype
from drafthead.models.images import ImageChat, Images, ImageSource
from drafthead.models.jais import Jais
from drafthead.models.llama import Llama
from drafthead.models.native import Native
from drafthead.models.shortcut import note_path, read_note, write_note
from drafthead.models.weights import read_weights

NATIVE: dict[str, type[Native]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), Llama),
    "jais": Jais,
    "cogvlm": CogVLM,
}
DEVICE_MAPS = ("auto", "balanced", "balanced_low_0", "sequential")


@dataclass(frozen=True)
class Pretrained:
    model: BaseModel
    chat: Chat
    folder: Path | None  # a model object may have none
    repetition_penalty: float  # the generation config's


@naming_memory("loading")
def load_pretrained(
    name: "str | os.PathLike[str] | torch.nn.Module",
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    *,
    quant: str | None = None,
    tokenizer: Any = None,
    images: ImageSource | None = None,
    device_map: str | None = None,
) -> Pretrained:
    """`name` is a folder, a Hub name or a transformers model. See docs/models.md."""
    if quant not in (None, *LARGEST):
        raise InputError(f"quant must be int8, int4 or fp8, not {quant!r}.")
    if device_map not in (None, *DEVICE_MAPS):
        raise InputError(f"device_map must be one of {', '.join(DEVICE_MAPS)}, not {device_map!r}.")
    if isinstance(name, torch.nn.Module):
        if quant or device_map or images is not None:
            raise InputError("quant, device_map and images need a checkpoint, not a model object.")
        return _held(name, dtype, device, tokenizer)
    device = pick_device(device)
    dtype = pick_dtype(dtype, device)
    start_early(device)
    folder = find_folder(name, "model")
    name, raw = lasting_name(name), read_json_object(folder / "config.json")
    if raw.get("quantization_config"):
        raise InputError(f"{name} is a quantized checkpoint; use the unquantized one.")
    family = family_of(raw)
    if images is not None and family != "cogvlm":
        raise InputError(f"Only CogVLM takes images, and {name} is of the type {family!r}.")
    if device_map and family in NOT_IN_TRANSFORMERS:
        raise InputError(f"device_map needs a model that transformers has, and {family} is none.")

    model: BaseModel
    is_native = isinstance(family, str) and family in NATIVE and not device_map
    path = (
        note_path(folder) if is_native and NATIVE[family] is Llama and tokenizer is None else None
    )
    noted = read_note(path, partial(find_tokenizer, None, folder, name)) if path else None
    if is_native:
        config = read_config(name, family, raw, noted and noted.config)
        model = NATIVE[family](name, config, read_weights(folder), dtype, device, quant)
    elif quant:
        raise InputError(f"quant works on one device, for the model types {', '.join(NATIVE)}.")
    else:
        from drafthead.models.adapting import adapt, load_module

        module = load_module(name, folder, raw, dtype, device_map or device)
        model, config = adapt(name, module, folder, device), None
    if isinstance(model, CogVLM) and images is not None:
        model.take_images(images)
    settings = stored_settings(folder, raw)
    if noted:
        return _with_chat(model, noted.tokenizer, folder, settings, noted.generation_fields)
    # Given no config, transformers would look for Jais's or CogVLM's own code.
    tokenizer = find_tokenizer(tokenizer, folder, name, None if model.in_transformers else config)
    if path:
        write_note(path, config, tokenizer, generation_fields())
    return _with_chat(model, tokenizer, folder, settings)


def load_chat(
    name: str | os.PathLike[str], tokenizer: Any = None, images: ImageSource | None = None
) -> tuple[Chat, int]:
    """The `chat` and the context length that `load_pretrained` gives, without the weights."""
    from transformers import AutoConfig

    from drafthead.models.adapter import context_length

    folder = find_folder(name, "model", weights=False)
    name, raw = lasting_name(name), read_json_object(folder / "config.json")
    family = family_of(raw)
    if isinstance(family, str) and family in NATIVE:
        config = read_config(name, family, raw)
    else:
        try:
            config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # transformers' validation has no common base class
            raise InputError(f"The config of {name} is not valid: {first_line(error)}.") from error
    tokenizer = find_tokenizer(
        tokenizer, folder, name, config if family in NOT_IN_TRANSFORMERS else None
    )
    chat = Chat(tokenizer, generation_of(name, stored_settings(folder, raw))[0])
    if family == "cogvlm":
        spec = ModelSpec(name, None, config.hidden_size, config.vocab_size)
        chat = ImageChat(tokenizer, chat.stop_ids, Images({} if images is None else images, spec))
    return chat, context_length(config.get_text_config(decoder=True))


def _held(module: Any, dtype: Any, device: Any, tokenizer: Any) -> Pretrained:
    """A model object stays where it is, and keeps its dtype."""
    from huggingface_hub import try_to_load_from_cache
    from transformers import PreTrainedModel

    from drafthead.models.adapting import adapt

    if not isinstance(module, PreTrainedModel) or not module.can_generate():
        raise InputError(f"{type(module).__name__} is not a causal language model of transformers.")
    name = lasting_name(module.name_or_path or "") or type(module).__name__
    if named_dtype(module.dtype) != (
        module.dtype if dtype in (None, "auto") else named_dtype(dtype)
    ):
        raise InputError(f"The model object has {module.dtype}, so leave out dtype or convert it.")
    places = [weight.device for weight in module.parameters() if not weight.is_meta]
    own = pick_device(next((place for place in places if place.type != "cpu"), "cpu"))
    is_sharded = len(set(getattr(module, "hf_device_map", {}).values())) > 1
    chosen = own if device in (None, "auto") else pick_device(device)
    if chosen != own and not is_sharded:
        raise InputError(f"The model object is on {own}, so leave out device or move it.")

    folder = Path(name) if module.name_or_path and Path(name).is_dir() else None
    if module.name_or_path and folder is None:
        with suppress(ValueError):  # not a Hub name either
            cached = try_to_load_from_cache(name, "config.json")
            folder = Path(cached).parent if isinstance(cached, str) else None
    tokenizer = find_tokenizer(tokenizer, folder, name)
    generation: Any = module.generation_config
    return _with_chat(adapt(name, module, folder, chosen), tokenizer, folder, generation.to_dict())


def _with_chat(
    model: BaseModel,
    tokenizer: Any,
    folder: Path | None,
    settings: Mapping[str, Any],
    fields: Sequence[str] = (),
) -> Pretrained:
    stop_ids, repetition_penalty = generation_of(model.spec.name, settings, fields)
    chat = Chat(tokenizer, stop_ids)
    if isinstance(model, CogVLM):
        chat = ImageChat(tokenizer, stop_ids, model.images)
    return Pretrained(model, chat, folder, repetition_penalty)
