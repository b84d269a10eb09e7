"""What the commands share: starting Hydra, reading settings from it, and reporting errors."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from drafthead.commands.mistakes import explained, naming_deleted_keys
from drafthead.commands.sweeps import Note, Notes, conclude
from drafthead.errors import InputError, first_line
from drafthead.eval.report.sweep import Point
from drafthead.files import make_folder
from drafthead.memory import within_memory

Config = dict[str, Any]
Figures = dict[str, float | None]  # a run's row in a sweep's table
Settings = TypeVar("Settings")

_STARTED = f"{datetime.now():%Y%m%d-%H%M%S}"
OUTPUTS = Path("outputs")
LATEST = OUTPUTS / "latest_head.txt"
COMMON_KEYS = ("device", "seed", "output_dir", "model", "tree")
MODEL_OPTIONS = ("quant", "tokenizer", "images", "device_map", "chat_template_kwargs")
PATH_KEYS = (
    "head",
    "init_head",
    "output_dir",
    "model.name",
    "model.tokenizer",
    "model.images",
    "data.path",
    "data.cache_dir",
    "cache_dir",
    "bench.path",
    "questions",
)


def _by_device(cpu: Any, gpu: Any, *, _root_: DictConfig) -> Any:
    from drafthead.models.hardware import pick_device

    return cpu if pick_device(_root_.device).type == "cpu" else gpu


OmegaConf.register_new_resolver("by_device", _by_device, replace=True)


def run(name: str, job: Callable[[Config], Figures]) -> None:
    """Run `job` on configs/NAME.yaml with the command line's overrides, or on each of a sweep's."""
    job = within_memory(job, name)
    started, notes = _STARTED, Notes(OUTPUTS.resolve())

    def task(config: DictConfig) -> None:  # which a launcher may send to another machine
        _set_up(started)
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            _run_point(job, config, _root(config.output_dir, name), notes)
            return
        with _one_sentence(), naming_deleted_keys():  # inside Hydra, which would print a traceback
            job(resolved(config))

    _set_up(started)
    sys.argv[1:] = map(quoted, sys.argv[1:])
    with _one_sentence():
        if int(os.environ.get("WORLD_SIZE") or 1) > 1 and {"-m", "--multirun"} & set(sys.argv):
            raise InputError("A sweep runs in one process, so launch each of its points by itself.")
        try:
            with explained(name):
                hydra.main("pkg://drafthead.configs", name, version_base="1.3")(task)()
        finally:  # an interrupted sweep still gets the table of its finished points
            points = conclude(notes.take())
        if failed := sum(point.error is not None for point in points):
            raise InputError(f"{failed} of the sweep's {len(points)} points failed.")


def _set_up(started: str) -> None:
    global _STARTED
    _STARTED = started
    logger = logging.getLogger("drafthead")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
    if "" not in sys.path:
        sys.path.append("")  # where a user's own drafter may be


def in_sweep() -> bool:
    return HydraConfig.initialized() and HydraConfig.get().mode == RunMode.MULTIRUN


@contextmanager
def _one_sentence() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def _run_point(
    job: Callable[[Config], Figures], config: DictConfig, root: Path, notes: Notes
) -> None:
    """A point that fails is reported, and the sweep goes on."""
    launch = HydraConfig.get()
    print(f"\nPoint {launch.job.num}: {' '.join(launch.overrides.task)}")
    overrides = OverridesParser.create().parse_overrides(list(launch.overrides.task))
    point = Point(launch.job.num, {o.key_or_group: str(o.value()) for o in overrides})
    note = Note(root, replace(point, error="It did not finish."))
    notes.leave(note)
    try:
        with naming_deleted_keys():
            settings = resolved(config)
            point = replace(point, figures=job(settings))
        note = replace(note, logger=settings.get("logger"), report=settings.get("report", True))
    except InputError as error:
        print(f"Error: {error}", file=sys.stderr)
        point = replace(point, error=str(error))
    except Exception as error:  # such as a fault in a user's drafter
        traceback.print_exc()
        point = replace(point, error=f"{type(error).__name__}: {first_line(error)}")
    notes.leave(replace(note, point=point))


def quoted(argument: str) -> str:
    """Hydra's grammar trips over accents, brackets and commas, which file names often have."""
    key, _, value = argument.partition("=")
    sweeping = "," in value and bool({"-m", "--multirun"} & set(sys.argv))
    if key not in PATH_KEYS or value in ("", "null") or value[0] in "'\"" or "${" in value:
        return argument
    parts = value.split(",") if sweeping else [value]
    return f"{key}=" + ",".join("'" + p.rstrip("\\").replace("'", "\\'") + "'" for p in parts)


def resolved(config: DictConfig) -> Config:
    from drafthead.models.hardware import pick_device

    check_keys(config.model, ("name", "dtype", *MODEL_OPTIONS), "model")
    try:
        for key in PATH_KEYS:  # an unset shell variable, as a rule
            if OmegaConf.select(config, key) == "":
                raise InputError(f"{key}= is empty.")
        pick_device(config.device)  # here, or OmegaConf would bury its error in one of its own
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        raise InputError(f"The config is not valid: {first_line(error)}.") from error


def model_options(config: Config) -> dict[str, Any]:
    return {key: config["model"].get(key) for key in MODEL_OPTIONS}


def check_keys(given: object, known: Collection[str], group: str = "") -> None:
    """Hydra lets `+key=` add any key, which would then be ignored."""
    if not isinstance(given, Mapping):
        raise InputError(f"{group} is a group of settings, not {given!r}.")
    if unknown := given.keys() - known:
        raise InputError(f"{group}{'.' * bool(group)}{min(unknown)} is not a setting.")


def settings_of(cls: type[Settings], config: Mapping[str, Any], group: str) -> Settings:
    check_keys(config[group], [field.name for field in fields(cls)], group)  # type: ignore[arg-type]
    try:
        return cls(**config[group])
    except TypeError as error:
        raise InputError(f"The settings under {group} are not complete: {error}.") from error


def new_folder(command: str) -> Path:
    return OUTPUTS / f"{command}-{_STARTED}"


def _root(given: object, command: str) -> Path:
    return new_folder(command) if given is None else Path(str(given)).expanduser()


def output_dir(config: Config, command: str) -> Path:
    """The run's folder, or a sweep point's, made now so that a bad one fails before the work."""
    folder, launch = _root(config["output_dir"], command), HydraConfig.get()
    if launch.mode == RunMode.MULTIRUN:
        folder /= str(launch.job.num)
    make_folder(folder)
    return folder
