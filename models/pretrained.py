"""Loading a base model, its tokenizer and its generation settings from a folder or the Hub."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import tqdm

from drafthead.errors import InputError, first_line
from drafthead.files import read_json_object
from drafthead.models.base import BaseModel
from drafthead.models.chat import Chat
from drafthead.models.hardware import pick_device, pick_dtype
from drafthead.models.llama import Llama
from drafthead.models.weights import read_weights

log = logging.getLogger(__name__)

# Generation settings that would change transformers' output, with the value that does nothing.
NOT_APPLIED: dict[str, Any] = {
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "min_p": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "sequence_bias": None,
    "stop_strings": None,
    "suppress_tokens": None,
    "typical_p": 1,
}


@dataclass(frozen=True)
class Pretrained:
    model: BaseModel
    chat: Chat
    folder: Path
    repetition_penalty: float  # the generation config's


class _SlowOnly(tqdm):  # type: ignore[type-arg]
    """A progress bar that stays away when the files are already in the cache."""

    def __init__(self, *args: Any, name: str | None = None, **kwargs: Any) -> None:
        kwargs["delay"] = 2
        super().__init__(*args, **kwargs)

    def display(self, *args: Any, **kwargs: Any) -> Any:
        return self.format_dict["elapsed"] > 2 and super().display(*args, **kwargs)


def find_folder(name: str | os.PathLike[str], what: str) -> Path:
    """A local folder, or the download of a Hub repository's configs and safetensors."""
    if not isinstance(name, str | os.PathLike) or name == "":
        raise InputError(f"The {what} must be a folder or a Hub name, not {name!r}.")
    path = Path(name).expanduser()
    if path.is_dir():
        return path
    if path.exists():
        raise InputError(f"The {what} must be a folder, but {name} is a file.")
    missing = f"The {what} {name} was not found: there is no such folder"
    is_path = not isinstance(name, str) or name.startswith((".", "/", "~")) or len(path.parts) > 2
    if is_path or (len(path.parts) == 2 and path.parent.is_dir()):
        raise InputError(f"{missing}.")
    from huggingface_hub import snapshot_download

    patterns = ["*.json", "model*.safetensors", "*.txt", "*.jinja", "*.model"]
    try:
        return Path(
            snapshot_download(
                str(name), allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_SlowOnly
            )
        )
    except Exception as error:  # the Hub client raises many kinds, and they differ by version
        raise InputError(f"{missing}, and the Hub said: {first_line(error)}.") from error


def load_pretrained(
    name: str | os.PathLike[str],
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
) -> Pretrained:
    device = pick_device(device)
    dtype = pick_dtype(dtype, device)
    folder = find_folder(name, "model")
    # A head stores this name, and must find the model again from any working directory.
    name = str(folder.resolve()) if Path(name).expanduser().is_dir() else str(name)
    raw = read_json_object(folder / "config.json")
    if raw.get("model_type") != "llama":
        raise InputError(f"{name} has the model_type {raw.get('model_type')!r}; only llama runs.")
    if raw.get("quantization_config"):
        raise InputError(f"{name} is a quantized checkpoint; use the unquantized one.")

    from transformers import AutoTokenizer, LlamaConfig

    try:
        config = LlamaConfig.from_dict(dict(raw))
    except Exception as error:  # transformers' validation has no common base class
        raise InputError(f"The config of {name} is not valid: {first_line(error)}.") from error
    model = Llama(name, config, read_weights(folder), dtype, device)
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"Cannot load the tokenizer of {name}: {first_line(error)}.") from error

    generation_config = folder / "generation_config.json"
    settings = read_json_object(generation_config) if generation_config.exists() else raw
    if ignored := [key for key, idle in NOT_APPLIED.items() if (settings.get(key) or idle) != idle]:
        log.warning("The generation settings %s of %s are not applied.", ", ".join(ignored), name)
    stops = settings.get("eos_token_id")
    stop_ids = [] if stops is None else [stops] if isinstance(stops, int) else stops
    penalty = settings.get("repetition_penalty") or 1.0
    return Pretrained(model, Chat(tokenizer, stop_ids), folder, penalty)
