"""Finding the class that a `_target_` names. Every folder may import this module."""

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
    try:
        found = getattr(import_module(module), name)
    except (ImportError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"Cannot import the {what} {path}: {first_line(error)}.") from error
    if not (isinstance(found, type) and issubclass(found, parent)):
        raise InputError(f"{path} is not a {what}.")
    if inspect.isabstract(found):
        missing = ", ".join(sorted(found.__abstractmethods__))  # type: ignore[attr-defined]
        raise InputError(f"{path} is not a {what}: it lacks {missing}.")
    return found


def construct(cls: type, what: str, options: Mapping[str, Any], *first: Any) -> Any:
    try:
        inspect.signature(cls).bind(*first, **options)
    except TypeError as error:
        raise InputError(f"The {what}'s settings do not suit {cls.__name__}: {error}.") from error
    return cls(*first, **options)
