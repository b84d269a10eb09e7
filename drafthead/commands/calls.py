"""`drafthead.train` and `drafthead.evaluate`: the two commands, called from Python."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException

from drafthead.classes import TARGET, path_of
from drafthead.commands import common
from drafthead.commands import eval as eval_command
from drafthead.commands import train as train_command
from drafthead.errors import InputError, first_line
from drafthead.files import read_json_object

Folder = str | os.PathLike[str]


def train(*overrides: str, config_dir: Folder | None = None, **settings: Any) -> Path:
    """Do what `drafthead train` does, and return the folder of the best head.

    `overrides` are the command's arguments. `settings` are the same keys with Python values, as in
    `drafter="eagle3", train={"max_steps": 500}`. A class stands for its `_target_`.
    """
    with _configured("train", overrides, settings, config_dir) as config:
        train_command.job(config)
    return Path(str(config["output_dir"])).expanduser() / "head"


def evaluate(*overrides: str, config_dir: Folder | None = None, **settings: Any) -> dict[str, Any]:
    """Do what `drafthead eval` does, and return the content of results.json. See `train`."""
    with _configured("eval", overrides, settings, config_dir) as config:
        folder = Path(str(config["output_dir"])).expanduser()
        eval_command.job(config)
    return read_json_object(folder / "results.json")


@contextmanager
def _configured(
    name: str, overrides: Sequence[str], settings: Mapping[str, Any], config_dir: Folder | None
) -> Iterator[common.Config]:
    """The command's config, with Hydra as the command has it. A caller's own Hydra comes back."""
    earlier = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module("drafthead.configs", version_base="1.3"):
            config = common.resolved(_compose(name, overrides, settings, config_dir))
            if config["output_dir"] is None and not config.get("resume"):
                config["output_dir"] = str(_new_folder(name))
            yield config
    finally:
        GlobalHydra.instance().hydra, HydraConfig.instance().cfg = earlier


def _compose(
    name: str, overrides: Sequence[str], settings: Mapping[str, Any], config_dir: Folder | None
) -> DictConfig:
    if wrong := [o for o in overrides if not isinstance(o, str) or o.startswith("-")]:
        raise InputError(f'An override is a text such as "seed=1", not {wrong[0]!r}.')
    groups = GlobalHydra.instance().config_loader().list_groups("")
    chosen = {k: v for k, v in settings.items() if k in groups and isinstance(v, str)}
    arguments = [*(f"{group}={choice}" for group, choice in chosen.items())]
    arguments += map(common.quoted, overrides)
    if config_dir is not None:
        if not (folder := Path(config_dir).expanduser().resolve()).is_dir():
            raise InputError(f"The config_dir {config_dir} is not a folder.")
        escaped = str(folder).replace("'", "\\'")
        arguments.append(f"hydra.searchpath=['file://{escaped}']")
    try:
        config = compose(name, arguments, return_hydra_config=True)
        HydraConfig.instance().set_config(config)
        with read_write(config), open_dict(config):
            del config["hydra"]
            for key in settings.keys() - chosen.keys():
                value = settings[key]
                value = _plain({TARGET: value} if isinstance(value, type) else value, key)
                whole = isinstance(value, dict) and TARGET in value  # no built-in's options stay
                OmegaConf.update(config, key, value, merge=not whole, force_add=True)
    except (HydraException, OmegaConfBaseException) as error:
        raise InputError(f"The settings are not valid: {first_line(error)}.") from error
    return config


def _plain(value: Any, key: str) -> Any:
    """As YAML would give it, with nothing that OmegaConf would interpolate."""
    if isinstance(value, type):
        return path_of(value)
    if isinstance(value, str | os.PathLike):
        return str(value).replace("${", "\\${")
    if isinstance(value, Mapping):
        return {name: _plain(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, Sequence):
        return [_plain(item, key) for item in value]
    if hasattr(value, "tolist"):  # NumPy's numbers
        return value.tolist()
    if not isinstance(value, int | float | None):
        raise InputError(
            f"{key} must be a number, a text or a path, not an object of {type(value).__name__}."
        )
    return value


def _new_folder(command: str) -> Path:
    """One process makes many calls, and some within a second."""
    stem = f"{command}-{datetime.now():%Y%m%d-%H%M%S}"
    names = (common.OUTPUTS / (f"{stem}.{n}" if n else stem) for n in itertools.count())
    return next(name for name in names if not name.exists())
