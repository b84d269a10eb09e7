"""A checkpoint on disk: one safetensors file with all that a run needs to resume."""

import json
import logging
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.data.tensor_file import read_versioned, write_versioned
from drafthead.errors import InputError, NewerFormatError, UnreadableError
from drafthead.files import sync, writing

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
GROUPS = ("head", "optimizer", "random")
SCRATCH = ".writing"  # a folder, since safetensors names its own unfinished file


@dataclass
class TrainState:
    """How far a run has come. `step` also gives its place in the data and in the LR schedule."""

    run: str  # an id, which its head and its logger carry too
    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)  # the latest read: total, then by depth

    def metrics(self) -> dict[str, Any]:
        metrics = {"step": self.step, "tokens": self.tokens, "seconds": round(self.seconds, 1)}
        return metrics | {"loss": self.losses[0], "loss_by_depth": self.losses[1:]}


@dataclass(frozen=True)
class Checkpoint:
    state: TrainState
    settings: Mapping[str, Any]  # those that decide the weights
    head: Mapping[str, Tensor]
    optimizer: Mapping[str, Tensor]
    random: Mapping[str, Tensor]  # RNG states, named as in `0/cpu` for rank 0

    def save(self, path: Path) -> None:
        record = json.dumps({"position": asdict(self.state), "settings": self.settings})
        tensors = {"record": torch.tensor(list(record.encode()), dtype=torch.uint8)}
        for group in GROUPS:
            for name, tensor in getattr(self, group).items():
                # A copy, since safetensors refuses tensors that share memory.
                tensors[f"{group}/{name}"] = tensor.detach().to("cpu", copy=True)
        if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
            raise InputError(
                f"{broken[0]} has NaN or infinite values at step {self.state.step}, so no "
                "checkpoint was written; lower optimizer.lr."
            )
        write_versioned(path, tensors, FORMAT_VERSION)
        sync(path)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        tensors = read_versioned(path, "checkpoint", FORMAT_VERSION)
        groups: dict[str, dict[str, Tensor]] = {group: {} for group in GROUPS}
        try:
            record = json.loads(tensors.pop("record").numpy().tobytes())
            for name, tensor in tensors.items():
                group, _, rest = name.partition("/")
                groups[group][rest] = tensor.clone()  # the file is mapped, and will be deleted
            return cls(TrainState(**record["position"]), record["settings"], **groups)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{path} is not a checkpoint.") from error


class Checkpoints:
    """A folder with a run's latest checkpoint and, in case that is damaged, the one before."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.latest: Path | None = None  # known to be intact

    def _paths(self) -> list[Path]:
        """The newest first."""
        found = {
            int(match[1]): path
            for path in self.folder.glob("step-*")
            if (match := re.fullmatch(r"step-([0-9]+)\.safetensors", path.name))
        }
        return [found[step] for step in sorted(found, reverse=True)]

    def load(self) -> Checkpoint | None:
        """The newest intact one, or None where the run never wrote any."""
        paths = self._paths()
        for path in paths:
            try:
                checkpoint, self.latest = Checkpoint.load(path), path
                return checkpoint
            except InputError as error:
                if isinstance(error, NewerFormatError | UnreadableError) or path == paths[-1]:
                    raise
                log.warning("%s The one before it is used.", error)
        return None

    def remove_partial(self) -> None:
        """Delete what a kill left half written, and the folder if that was all."""
        shutil.rmtree(self.folder / SCRATCH, ignore_errors=True)
        with suppress(OSError):
            self.folder.rmdir()

    def save(self, checkpoint: Checkpoint, last: bool = False) -> None:
        """Write it atomically. The previous one stays too, unless this is the run's `last`."""
        path = self.folder / f"step-{checkpoint.state.step}.safetensors"
        scratch = self.folder / SCRATCH
        try:
            with writing(path):
                scratch.mkdir(parents=True, exist_ok=True)
                checkpoint.save(scratch / path.name)
                (scratch / path.name).replace(path)
                for older in set(self._paths()) - {path, None if last else self.latest}:
                    older.unlink()
        finally:
            self.remove_partial()
        self.latest = path
