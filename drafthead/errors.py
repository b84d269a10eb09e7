"""Errors that a user can fix, and argument checks that raise them."""

import math
from numbers import Integral, Real


class InputError(ValueError):
    """A bad file, name or setting. The commands print its one sentence and no traceback."""


class NewerFormatError(InputError):
    """A later release wrote the file. It is intact, so an older one must not take its place."""


class UnreadableError(InputError):
    """This user may not read the file. It too is intact."""


class UntrustedCodeError(InputError):
    """A head names a class outside this package, and `allow_code` is not set."""

    def __init__(self, source: object, kind: str) -> None:
        super().__init__(source, kind)
        self.source, self.kind = source, kind

    def __str__(self) -> str:
        return (
            f"{self.source} needs the outside code {self.kind}; if you trust it, set allow_code to "
            "true, which in Python is an argument of load_head."
        )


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
