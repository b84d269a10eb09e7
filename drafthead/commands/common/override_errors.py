"""Hydra's errors about overrides, as one sentence that says what to type."""

import difflib
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from drafthead.errors import InputError, first_line

# Hydra raises a plain ValueError for `tree=16`, a TypeError for `tree=[16]`, and an OSError for a
# folder that it cannot make.
HYDRA_ERRORS = (HydraException, OmegaConfBaseException, ValueError, TypeError, OSError)


@contextmanager
def explain_deleted_keys() -> Iterator[None]:
    """Hydra lets `~key` delete any key, and a job would fail only where it reads that one."""
    try:
        yield
    except (KeyError, AttributeError) as error:
        key = getattr(error, "key", None) or next(iter(error.args), None)
        deleted = [word for word in sys.argv if word[:1] == "~" and word[1:].split(".")[-1] == key]
        if not deleted:
            raise
        raise InputError(f"{deleted[0][1:]} is needed, so leave out {deleted[0]}.") from error


def explain(error: Exception, config_name: str, arguments: Sequence[str]) -> str:
    """Why Hydra could not start with these arguments. This resets its global state."""
    if isinstance(error, OSError) and not isinstance(error, HydraException):
        return f"Cannot write {error.filename}: {error.strerror}."
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        return f"{group} must be one of {', '.join(error.options)}, not {choice!r}."
    if isinstance(error, OverrideParseException):
        if "={" in error.override:
            advice = "as in {enable_thinking:false}, with no quotes around a name"
            return f"Write the mapping in {error.override} {advice}."
        if "=" in error.override:
            return f"The value in {error.override} needs quotes of its own, as in \"key='a (b)'\"."
        return f"Settings are key=value pairs, and {error.override!r} is not one."

    groups, keys = _groups_and_keys(config_name)
    sweeping = bool({"-m", "--multirun"} & set(arguments))
    for override in _parsed(arguments):
        key, is_sweep = override.key_or_group, override.is_sweep_override()
        if is_sweep and not sweeping:
            advice = "add -m for a sweep, or write a list as [a,b]"
            return f"{override.input_line} has several values: {advice}."
        if key not in groups or override.is_delete():
            continue
        if key not in keys:  # a group of another command
            return _no_such_key(key, keys)
        for value in override.sweep_iterator() if is_sweep else [override.value()]:
            if value is None or isinstance(value, int | float | list):
                typed = (override.input_line or "").partition("=")[2]
                return f"{key} must be one of {', '.join(groups[key])}, not {typed}."
    if isinstance(cause := error.__cause__, ConfigAttributeError | ConfigKeyError):
        return _no_such_key(str(cause.full_key), keys)
    return f"The settings are not valid: {first_line(error)}."


def _parsed(arguments: Sequence[str]) -> Iterator[Override]:
    for argument in arguments:
        with suppress(HydraException):  # a flag, or its value
            yield OverridesParser.create().parse_override(argument)


def _groups_and_keys(config_name: str) -> tuple[dict[str, list[str]], list[str]]:
    """Every config group with its choices, and the dotted keys of this command."""
    GlobalHydra.instance().clear()
    with initialize_config_module("drafthead.configs", version_base="1.3"):
        loader = GlobalHydra.instance().config_loader()
        groups = {group: loader.get_group_options(group) for group in loader.list_groups("")}
        config: Any = OmegaConf.to_container(compose(config_name, return_hydra_config=True))
    choices = config.pop("hydra")["runtime"]["choices"]  # `experiment` is a group with no key
    return groups, [*_dotted_keys(config), *choices]


def _dotted_keys(config: Mapping[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        yield key
        if isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in _dotted_keys(value))


def _no_such_key(key: str, known: Sequence[str]) -> str:
    """Hydra would advise `+key=`, which is refused as well, but for a class's options."""
    group, _, option = key.partition(".")
    if key in known:
        return f"{key} is not a setting of the {group} that was chosen."
    near = [name for name in known if name.endswith(f".{key}")]
    if near := near or difflib.get_close_matches(key, known, n=1, cutoff=0.8):
        return f"{key} is not a setting; the nearest is {near[0]}."
    if group == "drafter" and group in known:
        return f"{key} is not in the drafter's file; if its class takes {option}, write +{key}=."
    return f"{key} is not a setting; --help lists them."
