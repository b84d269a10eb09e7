"""A head on disk: a folder with config.json and model.safetensors."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead import drafters
from drafthead.classes import import_class, path_of
from drafthead.drafters.base import Drafter
from drafthead.drafters.calibration import Confidence
from drafthead.errors import InputError, first_line, require_count
from drafthead.files import replacing, write_json
from drafthead.models.base import ModelSpec
from drafthead.models.weights import WEIGHTS, check_shapes, read_weights, write_file

FORMAT_VERSION = 1
CONFIG = "config.json"


def built_in_kinds() -> dict[str, type[Drafter]]:
    """Each module of this folder that defines a drafter, by its name."""
    kinds = {}
    for found in pkgutil.iter_modules(drafters.__path__):
        module = import_module(f"{drafters.__name__}.{found.name}")
        for value in vars(module).values():
            if _is_drafter(value) and value.__module__ == module.__name__:
                kinds[found.name] = value
    return kinds


def _is_drafter(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, Drafter) and not inspect.isabstract(value)


def kind_of(head: Drafter) -> str:
    """A built-in drafter's short name, or any other's import path."""
    names = {cls: kind for kind, cls in built_in_kinds().items()}
    return names.get(type(head), path_of(type(head)))


def _class_of(kind: str, source: Path, allow_code: bool) -> type[Drafter]:
    if kind in (kinds := built_in_kinds()):
        return kinds[kind]
    if "." not in kind:
        raise InputError(f"{source} is of the unknown kind {kind!r}; known: {', '.join(kinds)}.")
    if not allow_code:
        raise InputError(
            f"{source} needs the outside code {kind}; set allow_code to true if you trust it."
        )
    return import_drafter(kind)


def import_drafter(path: str) -> type[Drafter]:
    """The class with this import path. Importing runs its module's code."""
    return import_class(path, Drafter, "drafter")


def save_head(
    head: Drafter,
    folder: Path,
    dtype: torch.dtype = torch.float32,
    training: Mapping[str, Any] | None = None,
    keep_earlier: bool = False,
) -> None:
    """Replace `folder` with the head. `training` is a record for people and model cards."""
    if head.is_frozen:
        raise InputError(
            "A decoder's copy of a head cannot be saved; save the one that it was given."
        )
    tensors = {
        name: tensor.to(dtype) if tensor.is_floating_point() else tensor
        for name, tensor in head.state_dict().items()
    }
    _check_finite(tensors, f"The head to be saved as {folder}")
    config = {
        "format_version": FORMAT_VERSION,
        "kind": kind_of(head),
        "options": head.options,
        "calibration": [asdict(confidence) for confidence in head.calibration],
        "base": asdict(head.base),
        "training": training,
    }
    with replacing(folder, keep_earlier) as scratch:
        write_json(scratch / CONFIG, config)
        write_file(scratch / WEIGHTS, tensors)


def read_head(folder: Path, config: Mapping[str, Any], allow_code: bool = False) -> Drafter:
    require_count(f"format_version in {folder / CONFIG}", version := config["format_version"])
    if version > FORMAT_VERSION:
        raise InputError(
            f"{folder} is a head of format version {version}, and this drafthead reads up to "
            f"{FORMAT_VERSION}; upgrade drafthead."
        )
    cls = _class_of(str(config.get("kind")), folder, allow_code)

    def build() -> Drafter:
        head = cls(ModelSpec(**config["base"]), **config["options"])
        head.calibration = [Confidence(**c) for c in config["calibration"]] or head.calibration
        head._history = history if isinstance(history := config.get("training"), dict) else None
        return head

    return assemble(build, read_weights(folder), folder)


def assemble(build: Callable[[], Drafter], tensors: Mapping[str, Tensor], source: Path) -> Drafter:
    """Check the tensors against a head built without memory, then load them into a real one."""
    try:
        with torch.device("meta"):
            head = build()
    except KeyError as error:
        raise InputError(f"{source / CONFIG} lacks the key {error}.") from error
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{source / CONFIG} is not valid: {first_line(error)}.") from error
    wanted = head.state_dict()
    check_shapes(tensors, {name: tensor.shape for name, tensor in wanted.items()}, source)
    _check_finite(tensors, str(source))
    with torch.random.fork_rng(devices=[]):  # loading must not disturb a caller's random state
        head = build()
    head.load_state_dict(tensors)
    if (ids := head.token_ids) is not None:
        in_range = ids.min() >= 0 and ids.max() < head.base.vocab_size
        if not in_range or len(ids.unique()) < len(ids):
            raise InputError(f"The draft vocabulary of {source} has repeated or unknown tokens.")
    return head.eval()


def _check_finite(tensors: Mapping[str, Tensor], what: str) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{what} has NaN or infinite values in the tensor {name}.")
