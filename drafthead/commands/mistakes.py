"""Hydra's complaints about a command line, as one sentence that says what to type."""

import difflib
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from hydra import compose, initialize_config_module
from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf import OmegaConf

from drafthead.errors import InputError, first_line

RAISE = "HYDRA_FULL_ERROR"  # without which Hydra prints its error and exits


@contextmanager
def explained(command: str) -> Iterator[None]:
    if os.environ.get(RAISE):  # the user asks for Hydra's own traceback
        yield
        return
    os.environ[RAISE] = "1"
    try:
        yield
    except HydraException as error:
        raise InputError(_explain(error, command)) from error
    finally:
        del os.environ[RAISE]


@contextmanager
def naming_deleted_keys() -> Iterator[None]:
    """Hydra lets `~key` delete any key, and a job would fail only where it reads that one."""
    try:
        yield
    except (KeyError, AttributeError) as error:
        key = getattr(error, "key", None) or next(iter(error.args), None)
        if f"~{key}" not in sys.argv:
            raise
        raise InputError(f"{key} is needed, so leave out ~{key}.") from error


def _explain(error: HydraException, command: str) -> str:
    line = first_line(error)
    quoted = line.partition("'")[2].rpartition("'")[0]
    if isinstance(error, MissingConfigException) and error.options and error.missing_cfg_file:
        group, _, choice = error.missing_cfg_file.rpartition("/")
        return f"{group} must be one of {', '.join(error.options)}, not {choice!r}."
    if isinstance(error, OverrideParseException):
        if "=" in error.override:
            return f"The value in {error.override} needs quotes of its own, as in \"key='a (b)'\"."
        return f"Settings are key=value pairs, and {error.override!r} is not one."
    if line.startswith("Ambiguous value"):
        return f"{quoted} has several values: add -m for a sweep, or write a list as [a,b]."
    is_unknown = "is not in struct" in str(error.__cause__) or "No match in the defaults" in line
    if line.startswith("Could not override") and is_unknown:
        return _no_such_key(quoted, command)
    return f"The settings are not valid: {line}."


def _no_such_key(key: str, command: str) -> str:
    """Hydra would advise `+key=`, which is refused as well, but for a class's options."""
    with initialize_config_module("drafthead.configs", version_base="1.3"):
        known = list(_keys(OmegaConf.to_container(compose(command))))  # type: ignore[arg-type]
    group, _, option = key.partition(".")
    if key in known:
        return f"{key} is not a setting of the {group} that was chosen."
    near = [name for name in known if name.endswith(f".{key}")]
    if near := near or difflib.get_close_matches(key, known, n=1, cutoff=0.8):
        return f"{key} is not a setting; the nearest is {near[0]}."
    if group == "drafter" and group in known:
        return f"{key} is not in the drafter's file; if its class takes {option}, write +{key}=."
    return f"{key} is not a setting; --help lists them."


def _keys(config: Mapping[str, Any]) -> Iterator[str]:
    for key, value in config.items():
        yield key
        if isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in _keys(value))
