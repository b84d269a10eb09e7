"""`drafthead.train` and `drafthead.evaluate`: the two commands, called from Python."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from drafthead.classes import TARGET, path_of
from drafthead.commands import eval as eval_command
from drafthead.commands import train as train_command
from drafthead.commands.common.config import Config, for_hydra, resolved
from drafthead.commands.common.in_memory import InMemory
from drafthead.commands.common.override_errors import HYDRA_ERRORS, explain
from drafthead.errors import InputError
from drafthead.eval.results_format import read_results

Folder = str | os.PathLike[str]
SHARED_KEYS = {  # of the training loop, whichever class the group names
    "loss": ["depth", "depth_decay", "anchors"],
    "optimizer": ["lr", "weight_decay", "warm_up", "clip"],
}


def train(*overrides: str, config_dir: Folder | None = None, **settings: Any) -> Path:
    """Do what `drafthead train` does, and return the folder of the best head.

    `overrides` are the command's arguments. `settings` are the same keys with Python values, as in
    `drafter="eagle3", train={"max_steps": 500}`. A class stands for its `_target_`. `model` may
    be a model of transformers or a `Decoder`, and `init_head` or `evaluate`'s `head` a head.
    """
    held, settings = InMemory.split(settings, "init_head")
    with _configured("train", overrides, settings, config_dir, held) as config:
        train_command.job(config, held)
    return Path(str(config["output_dir"])).expanduser() / "head"


def evaluate(*overrides: str, config_dir: Folder | None = None, **settings: Any) -> dict[str, Any]:
    """Do what `drafthead eval` does, and return the content of results.json. See `train`."""
    held, settings = InMemory.split(settings, "head")
    with _configured("eval", overrides, settings, config_dir, held) as config:
        eval_command.job(config, held=held)
    return read_results(Path(str(config["output_dir"])).expanduser())


@contextmanager
def _configured(
    name: str,
    overrides: Sequence[str],
    settings: Mapping[str, Any],
    config_dir: Folder | None,
    held: InMemory,
) -> Iterator[Config]:
    """The command's config, with Hydra as the command has it. A caller's own Hydra comes back."""
    earlier = GlobalHydra.instance().hydra, HydraConfig.instance().cfg
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module("drafthead.configs", version_base="1.3"):
            config = _compose(name, overrides, settings, config_dir)
            if held.model is not None and config.device == "auto":
                config.device = held.device
            yield resolved(config)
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
    arguments += map(for_hydra, overrides)
    if config_dir is not None:
        if not (folder := Path(config_dir).expanduser().resolve()).is_dir():
            raise InputError(f"The config_dir {config_dir} is not a folder.")
        escaped = str(folder).replace("'", "\\'")
        arguments.append(f"hydra.searchpath=['file://{escaped}']")
    try:
        config = compose(name, arguments, return_hydra_config=True)
        with read_write(config), open_dict(config):
            for key in settings.keys() - chosen.keys():
                value = settings[key]
                value = _plain({TARGET: value} if isinstance(value, type) else value, key)
                whole = isinstance(value, dict) and TARGET in value  # no built-in's options stay
                if whole and key in SHARED_KEYS and key in config:
                    group: Any = OmegaConf.to_container(config[key])
                    value = {k: group[k] for k in SHARED_KEYS[key] if k in group} | value
                OmegaConf.update(config, key, value, merge=not whole, force_add=True)
    except InputError:
        raise
    except HYDRA_ERRORS as error:
        raise InputError(explain(error, name, arguments)) from error
    HydraConfig.instance().set_config(config)
    return OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"])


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
