"""The error for what a user can mend, and checks that raise it. Every folder may import this."""

import math
from numbers import Integral, Real


class InputError(ValueError):
    """A bad file, name or setting. The commands print its one sentence and no traceback."""


class NewerFormatError(InputError):
    """Not damage, so an older file must not be used in its place."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote in an `InputError`."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require_count(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (whole and isinstance(value, Integral) and least <= int(value) <= most):
        span = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise InputError(f"{name} must be a whole number {span}, not {value!r}.")


def require_number(name: str, value: object, most: float = math.inf, zero: bool = False) -> None:
    """Refuse all but a finite number above 0 (or 0 itself, with `zero`), up to `most`."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (math.isfinite(number) and (number >= 0 if zero else number > 0) and number <= most):
        span = ("of 0 or more" if zero else "above 0") + (
            "" if most == math.inf else f", up to {most}"
        )
        raise InputError(f"{name} must be a number {span}, not {value!r}.")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}.")


def require_version(path: object, version: object, newest: int) -> None:
    require_count(f"format_version in {path}", version)
    if isinstance(version, int) and version > newest:
        raise NewerFormatError(
            f"{path} has the format version {version}, and this drafthead reads up to {newest}; "
            "upgrade drafthead."
        )
