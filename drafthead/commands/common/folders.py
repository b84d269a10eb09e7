"""Choosing a run's output folder, and locking it against a second run."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode

from drafthead.files import locked, make_folder, writing

OUTPUTS = Path("outputs")
LATEST_HEAD = OUTPUTS / "latest_head.txt"
HYDRA_DEFAULTS = {"run.dir": ".", "sweep.dir": "outputs", "sweep.subdir": "."}  # common.yaml's


def in_sweep() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


def hydra_path(key: str) -> str | None:
    """The value of `hydra.KEY`, if the user set it."""
    hydra, (group, name) = HydraConfig.get(), key.split(".")
    value = str(getattr(getattr(hydra, group), name))
    typed = {override.lstrip("+").partition("=")[0] for override in hydra.overrides.hydra}
    return value if value != HYDRA_DEFAULTS[key] or f"hydra.{key}" in typed else None


def hydra_folder() -> str | None:
    """The user's `hydra.run.dir`, or in a sweep their `hydra.sweep.dir`."""
    path = hydra_path("sweep.dir" if in_sweep() else "run.dir")
    return path and str(Path(HydraConfig.get().runtime.cwd, path))  # hydra.job.chdir may have moved


def new_folder(command: str) -> Path:
    """Create outputs/COMMAND-DATE-TIME, or add .1, .2, ... if another run has that name."""
    make_folder(OUTPUTS)
    stem = f"{command}-{datetime.now():%Y%m%d-%H%M%S}"
    for number in itertools.count():
        folder = OUTPUTS / (f"{stem}.{number}" if number else stem)
        with writing(folder), suppress(FileExistsError):
            folder.mkdir()  # atomic, so only one process gets each name
            break
    return folder


def refuse_if_locked(config: dict[str, Any], command: str) -> None:
    """For before a model is loaded, which would take time and the other run's memory."""
    given = config["output_dir"]
    if given is not None and (folder := Path(str(given)).expanduser()).is_dir():
        with locked(folder, command):
            pass


@contextmanager
def output_folder(config: dict[str, Any], command: str) -> Iterator[Path]:
    """Create and lock the config's `output_dir`. If it has none, a new one is recorded in it.

    Each command has its own lock, so a run's folder can take an evaluation while it trains.
    """
    if config["output_dir"] is None:
        config["output_dir"] = str(new_folder(command))
    with locked(folder := Path(str(config["output_dir"])).expanduser(), command):
        yield folder
