"""Finding a model, a head or a tokenizer, in a folder or on the Hub."""

import os
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from drafthead.errors import InputError, first_line

TOKENIZER_FILES = ("*token*", "vocab*", "*.model", "tekken.json")


class _SlowOnly(tqdm):  # type: ignore[type-arg]
    """A progress bar that stays away when the files are already in the cache."""

    def __init__(self, *args: Any, name: str | None = None, **kwargs: Any) -> None:
        kwargs["delay"] = 2
        super().__init__(*args, **kwargs)

    def display(self, *args: Any, **kwargs: Any) -> Any:
        return self.format_dict["elapsed"] > 2 and super().display(*args, **kwargs)


def find_folder(name: str | os.PathLike[str], what: str, weights: bool = True) -> Path:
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

    patterns = ["*.json", "*.txt", "*.jinja", "*.model"] + ["model*.safetensors"] * weights
    try:
        return Path(
            snapshot_download(
                str(name), allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_SlowOnly
            )
        )
    except Exception as error:  # the Hub client raises many kinds, and they differ by version
        raise InputError(f"{missing}, and the Hub said: {first_line(error)}.") from error


def lasting_name(name: str | os.PathLike[str]) -> str:
    """A head stores this name, and must find the model again from any working directory."""
    path = Path(name).expanduser()
    return str(path.resolve() if name and path.is_dir() else name)


def find_tokenizer(given: Any, folder: Path | None, name: str, config: Any = None) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerBase

    if isinstance(given, PreTrainedTokenizerBase):
        return given
    if given is not None:
        folder, name, config = find_folder(given, "tokenizer", weights=False), given, None
    # Without its files, transformers makes up an empty tokenizer.
    if folder is None or not any(next(folder.glob(files), None) for files in TOKENIZER_FILES):
        raise InputError(f"{name} comes with no tokenizer, so name one with tokenizer=.")
    try:
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    except Exception as error:
        raise InputError(f"Cannot load the tokenizer of {name}: {first_line(error)}.") from error
