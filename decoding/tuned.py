"""The trees that `drafthead tune` found, in a file beside a head. `tree=auto` prefers them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch

from drafthead.decoding.auto import SHORT_TEXT
from drafthead.drafters.base import Drafter
from drafthead.errors import InputError, first_line, require_count
from drafthead.files import read_json_object, write_json
from drafthead.models.hardware import describe

FORMAT_VERSION = 1
NAME = "tuned_trees.json"


@dataclass(frozen=True)
class Setting:
    """What a best tree depends on."""

    hardware: str
    dtype: str
    batch_size: int
    lookup: bool

    @classmethod
    def of(cls, device: torch.device, dtype: torch.dtype, batch: int, lookup: bool) -> "Setting":
        return cls(describe(device), str(dtype).removeprefix("torch."), batch, lookup)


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
    stored = read_json_object(path)
    if isinstance(version := stored.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(
            f"{path} has the format version {version}, and this drafthead reads up to "
            f"{FORMAT_VERSION}; upgrade drafthead, or delete that file."
        )
    try:
        return [Tuned(**t | {"setting": Setting(**t["setting"])}) for t in stored["trees"]]
    except (LookupError, TypeError, InputError) as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}); delete it and tune the head again."
        ) from error


def store_tuned(folder: Path, tuned: Tuned) -> None:
    """It takes the place of an earlier tree for the same setting, and of no other."""
    trees = [*(other for other in read_tuned(folder) if other.setting != tuned.setting), tuned]
    write_json(folder / NAME, {"format_version": FORMAT_VERSION, "trees": list(map(asdict, trees))})


def with_tuned(head: Drafter, folder: Path) -> Drafter:
    head.tuned = read_tuned(folder)
    return head


def tuned_sizes(
    head: Drafter | None, device: torch.device, batch: int, length: int, lookup: bool
) -> dict[str, int] | None:
    """For a head with the model's dtype. A much longer text than was timed costs more a node."""
    if head is None or not head.tuned:
        return None
    setting = Setting.of(device, head.output(0).dtype, batch, lookup)
    for tuned in head.tuned:
        if tuned.setting == setting and length <= max(2 * tuned.text_length, SHORT_TEXT):
            return {"nodes": tuned.nodes, "width": tuned.width, "depth": tuned.depth}
    return None
