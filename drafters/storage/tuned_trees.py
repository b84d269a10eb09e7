"""tuned_trees.json: the trees that `drafthead tune` found, in a file beside a head."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from drafthead.errors import InputError, first_line, require_count, require_flag
from drafthead.files import read_versioned, write_json
from drafthead.kernels.quantization import MODEL_QUANTS
from drafthead.models.hardware import DTYPES, describe

FORMAT_VERSION = 2
NAME = "tuned_trees.json"
ANY = "any"  # version 1 had neither `quant` nor `invariant`, and its trees serve all of them


@dataclass(frozen=True)
class Setting:
    """What a best tree depends on."""

    hardware: str
    dtype: str
    batch_size: int
    lookup: bool
    quant: str | None = ANY
    invariant: bool | str = ANY

    def __post_init__(self) -> None:
        require_count("batch_size", self.batch_size)
        require_flag("lookup", self.lookup)
        if self.invariant != ANY:
            require_flag("invariant", self.invariant)
        if not isinstance(self.hardware, str):
            raise InputError(f"hardware must be a text, not {self.hardware!r}.")
        for name, known in (("dtype", [*DTYPES]), ("quant", [None, ANY, *MODEL_QUANTS])):
            if getattr(self, name) not in known:
                raise InputError(f"the {name} {getattr(self, name)!r} is unknown.")

    @classmethod
    def of(
        cls,
        device: torch.device,
        dtype: torch.dtype,
        batch: int,
        lookup: bool,
        quant: str | None = ANY,
        invariant: bool | str = ANY,
    ) -> "Setting":
        name = str(dtype).removeprefix("torch.")
        return cls(describe(device), name, batch, lookup, quant, invariant)


@dataclass(frozen=True)
class Tuned:
    setting: Setting
    nodes: int  # of a best-first tree; 1 is plain decoding
    width: int
    depth: int
    text_length: int  # at which its steps were timed
    measured: Mapping[str, Any] = field(default_factory=dict)  # a record for people

    def __post_init__(self) -> None:
        for name in ("nodes", "width", "depth", "text_length"):
            require_count(name, getattr(self, name))


def read_tuned(folder: Path) -> list[Tuned]:
    if not (path := folder / NAME).exists():
        return []
    stored = read_versioned(path, FORMAT_VERSION)
    try:
        return [Tuned(**t | {"setting": Setting(**t["setting"])}) for t in stored["trees"]]
    except (LookupError, TypeError, InputError) as error:
        raise damaged(folder, error) from error


def damaged(folder: Path, error: Exception) -> InputError:
    cause = f"it lacks the key {error}" if isinstance(error, KeyError) else first_line(error)
    return InputError(f"{folder / NAME} is damaged ({cause}); delete it and tune the head again.")


def write_tuned(folder: Path, trees: Sequence[Tuned]) -> None:
    write_json(folder / NAME, {"format_version": FORMAT_VERSION, "trees": list(map(asdict, trees))})


def store_tuned(folder: Path, tuned: Tuned) -> None:
    """It takes the place of an earlier tree for the same setting, and of no other."""
    others = [other for other in read_tuned(folder) if other.setting != tuned.setting]
    write_tuned(folder, [*others, tuned])
