"""The error for what a user can mend. Every folder may import this module."""


class InputError(ValueError):
    """A bad file, name or setting. The commands print its one sentence and no traceback."""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, short enough to quote in an `InputError`."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def require_count(name: str, value: object, least: int = 1, most: int | None = None) -> None:
    """Refuse a setting that is not a whole number in the given range."""
    whole = isinstance(value, int) and not isinstance(value, bool)
    if whole and isinstance(value, int) and value >= least and (most is None or value <= most):
        return
    span = f"of {least} or more" if most is None else f"from {least} to {most}"
    raise InputError(f"{name} must be a whole number {span}, not {value!r}.")
