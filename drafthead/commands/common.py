"""What the commands share: starting Hydra, reading settings from it, and reporting errors."""

import logging
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import fields
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from drafthead.errors import InputError, first_line
from drafthead.files import make_folder

Config = dict[str, Any]
Settings = TypeVar("Settings")

OUTPUTS = Path("outputs")
LATEST = OUTPUTS / "latest_head.txt"
COMMON_KEYS = ("device", "seed", "output_dir", "model", "tree")
PATH_KEYS = (
    "head",
    "output_dir",
    "model.name",
    "data.path",
    "data.cache_dir",
    "bench.path",
    "questions",
)


def _by_device(cpu: Any, gpu: Any, *, _root_: DictConfig) -> Any:
    from drafthead.models.hardware import pick_device

    return cpu if pick_device(_root_.device).type == "cpu" else gpu


OmegaConf.register_new_resolver("by_device", _by_device, replace=True)


def run(name: str, job: Callable[[Config], None]) -> None:
    """Run `job` on configs/NAME.yaml with the command line's overrides."""

    def guarded(config: DictConfig) -> None:
        try:
            if (launch := HydraConfig.get()).mode == RunMode.MULTIRUN:
                print(f"\nPoint {launch.job.num}: {' '.join(launch.overrides.task)}")
            job(resolved(config))
        except InputError as error:
            sys.exit(f"Error: {error}")

    logger = logging.getLogger("drafthead")
    if not logger.handlers:
        logger.addHandler(logging.StreamHandler())
        logger.setLevel(logging.INFO)
    if "" not in sys.path:
        sys.path.append("")  # where a user's own drafter may be
    sys.argv[1:] = map(_quoted, sys.argv[1:])
    try:
        hydra.main("pkg://drafthead.configs", name, version_base="1.3")(guarded)()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)


def _quoted(argument: str) -> str:
    """Hydra's grammar trips over accents, brackets and commas, which file names often have."""
    key, _, value = argument.partition("=")
    sweeping = "," in value and bool({"-m", "--multirun"} & set(sys.argv))
    if key not in PATH_KEYS or value in ("", "null") or value[0] in "'\"" or "${" in value:
        return argument
    parts = value.split(",") if sweeping else [value]
    return f"{key}=" + ",".join("'" + p.rstrip("\\").replace("'", "\\'") + "'" for p in parts)


def resolved(config: DictConfig) -> Config:
    from drafthead.models.hardware import pick_device

    check_keys(config.model, ("name", "dtype"), "model")
    for key in PATH_KEYS:  # an unset shell variable, as a rule
        if OmegaConf.select(config, key) == "":
            raise InputError(f"{key}= is empty.")
    pick_device(config.device)  # here, or OmegaConf would bury its error in one of its own
    try:
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)  # type: ignore[return-value]
    except OmegaConfBaseException as error:
        raise InputError(f"The config is not valid: {first_line(error)}.") from error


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


def output_dir(config: Config, command: str) -> Path:
    """The run's folder, or a sweep point's, made now so that a bad one fails before the work."""
    hydra_config = HydraConfig.get()
    if config["output_dir"] is not None:
        folder = Path(str(config["output_dir"])).expanduser()
    else:
        folder = OUTPUTS / f"{command}-{_STARTED:%Y%m%d-%H%M%S}"
    if hydra_config.mode == RunMode.MULTIRUN:
        folder /= str(hydra_config.job.num)
    make_folder(folder)
    return folder


_STARTED = datetime.now()
