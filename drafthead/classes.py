"""Importing and constructing the class that a `_target_` names."""

import inspect
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from drafthead.errors import InputError, first_line

TARGET = "_target_"


def path_of(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def import_class(path: str, parent: type, what: str) -> Any:
    """The subclass of `parent` with this import path. Importing runs its module's code."""
    if "<locals>" in path:
        raise InputError(f"The {what} {path} must be defined outside any function.")
    module, _, name = path.rpartition(".")
    if not (module and all(path.split("."))):
        raise InputError(f"The {what} must be named as module.Class, not {path!r}.")
    try:  # any other error is a bug in that module, and keeps its traceback
        found = getattr(import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise InputError(f"Cannot import the {what} {path}: {first_line(error)}.") from error
    if found is None:
        raise InputError(f"Cannot import the {what} {path}: {module} has no {name}.")
    if not (isinstance(found, type) and issubclass(found, parent)):
        raise InputError(f"{path} is not a {what}.")
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))  # type: ignore[attr-defined]
        raise InputError(f"{path} is not a {what}: it lacks {missing}.")
    return found


def construct(cls: type, what: str, options: Mapping[str, Any], *args: Any) -> Any:
    """Options that do not fit the signature are an `InputError`. The constructor's own are not."""
    try:
        inspect.signature(cls).bind(*args, **options)
    except TypeError as error:
        raise InputError(f"The {what}'s settings do not suit {cls.__name__}: {error}.") from error
    return cls(*args, **options)
