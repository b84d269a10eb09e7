"""Resolving the name of a model, a head or a tokenizer to a folder, local or from the Hub."""

import logging
import os
import stat
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from drafthead.errors import InputError, UnreadableError, first_line

log = logging.getLogger(__name__)

LORA_CONFIG, LORA_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


class UnavailableError(InputError):
    """No folder has the name, and the Hub does not serve it."""


class _DelayedProgressBar(tqdm):  # type: ignore[type-arg]
    """Appears only after 2 s, so that files already in the cache show none."""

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
    try:
        mode = path.stat().st_mode  # from Python 3.14 on, `is_dir` hides a permission error
    except (FileNotFoundError, NotADirectoryError, ValueError):  # the last for a NUL in the name
        pass
    except OSError as error:
        raise UnreadableError(f"Cannot read the {what} {name}: {error.strerror}.") from error
    else:
        if stat.S_ISDIR(mode):
            return path
        raise InputError(f"The {what} must be a folder, but {name} is a file.")
    is_path = not isinstance(name, str) or name.startswith((".", "/", "~")) or len(path.parts) > 2
    if is_path or (len(path.parts) == 2 and path.parent.is_dir()):
        raise UnavailableError(f"The {what} {name} was not found: there is no such folder.")
    return _download(str(name), what, weights)


def _download(name: str, what: str, weights: bool) -> Path:
    from huggingface_hub import errors, snapshot_download

    patterns = ["*.json", "*.txt", "*.jinja", "*.model"]
    patterns += ["model*.safetensors", LORA_WEIGHTS] * weights
    missing = f"The {what} {name} was not found: there is no such folder"
    try:
        folder = snapshot_download(
            name, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_DelayedProgressBar
        )
    except errors.GatedRepoError as error:
        raise UnavailableError(
            f"The {what} {name} is gated: accept its licence at https://huggingface.co/{name}, "
            "and log in with `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise UnavailableError(
            f"{missing} or Hub repository; for a private one, log in with `hf auth login`."
        ) from error
    except PermissionError as error:
        raise UnreadableError(
            f"Cannot use {error.filename} in the Hub's cache: {error.strerror}; "
            "HF_HUB_CACHE names another cache."
        ) from error
    except (OSError, errors.HTTPError, RuntimeError) as error:  # the last is the Xet client's
        # transformers downloads only the files that it reads, so its snapshots look incomplete.
        if isinstance(error, errors.LocalEntryNotFoundError) and (cached := cached_folder(name)):
            log.warning("Using the cached files of %s. %s.", name, first_line(error))
            return cached
        raise UnavailableError(
            f"{missing}, and the download from the Hub failed: {first_line(error)}."
        ) from error
    return Path(folder)


def cached_folder(name: str) -> Path | None:
    """A repository's folder in the Hub's cache, with no request to the Hub."""
    from huggingface_hub import errors, try_to_load_from_cache

    try:
        configs = [try_to_load_from_cache(name, file) for file in ("config.json", LORA_CONFIG)]
    except errors.HFValidationError:  # not a Hub name
        return None
    return next((Path(config).parent for config in configs if isinstance(config, str)), None)


def canonical_name(name: str | os.PathLike[str]) -> str:
    """A head stores this name, and must find the model again from any working directory."""
    path = Path(name).expanduser()
    return str(path.resolve() if name and path.is_dir() else name)
