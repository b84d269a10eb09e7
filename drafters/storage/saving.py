"""Saving a head: a folder with config.json and model.safetensors."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from drafthead.classes import path_of
from drafthead.errors import InputError
from drafthead.files import replacing, write_json
from drafthead.kernels.structs import Calibration
from drafthead.models.base import ModelSpec
from drafthead.models.loading.weights import WEIGHTS, write_file

FORMAT_VERSION = 1
CONFIG = "config.json"
BUILT_IN: dict[str, Any] = {}  # the classes imported so far from drafters/, by module name


class Storable(Protocol):
    """What is stored of a `Drafter`, which imports this module."""

    base: ModelSpec
    options: dict[str, Any]
    calibration: Sequence[Calibration]
    tuned: Sequence[Any]
    is_frozen: bool
    _history: Mapping[str, Any] | None

    def state_dict(self) -> dict[str, Any]: ...
    def parameters(self) -> Iterator[Tensor]: ...


def register_kind(cls: type) -> None:
    package, _, module = cls.__module__.rpartition(".")
    if package == "drafthead.drafters" and not inspect.isabstract(cls):
        BUILT_IN[module] = cls


def kind_of(head: Storable) -> str:
    """A built-in drafter's short name, or any other's import path."""
    names = {cls: kind for kind, cls in BUILT_IN.items()}
    return names.get(type(head), path_of(type(head)))


def config_of(head: Storable, training: Mapping[str, Any] | None = None) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "kind": kind_of(head),
        "options": head.options,
        "calibration": [at_depth._asdict() for at_depth in head.calibration],
        "base": asdict(head.base),
        "training": training,
    }


def save_head(
    head: Storable,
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
        # Copies, since safetensors refuses the tensors of tied layers.
        name: tensor.to("cpu", dtype if tensor.is_floating_point() else None, copy=True)
        for name, tensor in head.state_dict().items()
    }
    check_finite(tensors, f"The head to be saved as {folder}")
    with replacing(folder, keep_earlier) as scratch:
        write_json(scratch / CONFIG, config_of(head, training))
        write_file(scratch / WEIGHTS, tensors)


def check_finite(tensors: Mapping[str, Tensor], what: str) -> None:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"{what} has NaN or infinite values in the tensor {name}.")
