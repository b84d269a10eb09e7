"""Atomic writes, folder locks and JSON files, with errors that name the path."""

import itertools
import json
import logging
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from drafthead.errors import InputError, first_line, require_version

log = logging.getLogger(__name__)


def make_folder(path: Path) -> None:
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {path}: {error.strerror}.") from error


@contextmanager
def locked(folder: Path, name: str, wait: bool = False) -> Iterator[None]:
    """Create the folder and hold its lock `name`. The OS releases it if the process is killed."""
    from filelock import FileLock, Timeout

    make_folder(folder)
    lock = FileLock(folder / f".{name}.lock")
    with writing(folder):
        try:
            lock.acquire(blocking=wait)
        except Timeout:
            raise InputError(
                f"Another run is writing to {folder}; wait for it, or set another output_dir."
            ) from None
    try:
        yield
    finally:
        lock.release()


def _move_aside(path: Path) -> Path:
    names = (path.with_name(f"{path.stem}.{n}{path.suffix}") for n in itertools.count(1))
    return path.rename(next(name for name in names if not name.exists()))


def set_aside(path: Path) -> None:
    """Rename `name.ext`, if there is one, to the first free of `name.1.ext`, `name.2.ext`, ..."""
    if path.exists():
        log.info("The earlier %s is now %s.", path, _move_aside(path).name)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """fsync a file, or all files in a folder, before an older version is deleted."""
    for found in path.rglob("*") if path.is_dir() else [path]:
        if found.is_file():
            with found.open("r+b") as file:
                os.fsync(file.fileno())


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError`, such as a full disk, into an `InputError` that names `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or first_line(error)}.") from error


@contextmanager
def replacing(path: Path, keep_earlier: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, and rename it to `path` on success.

    With `keep_earlier`, what is already at `path` is set aside instead of deleted.
    """
    make_folder(path.parent)
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with writing(path):
        try:
            yield scratch
            sync(scratch)
            if keep_earlier:
                set_aside(path)
            earlier = _move_aside(path) if path.is_dir() else None  # no rename replaces a folder
            scratch.replace(path)
            if earlier is not None:
                _remove(earlier)
        finally:
            _remove(scratch)


def remove_partial(path: Path) -> None:
    """Delete what a killed `replacing(path)` left behind. Hold the folder's lock."""
    for leftover in path.parent.glob(f".{path.name}.*.partial"):
        with suppress(OSError):
            _remove(leftover)


def write_text(path: Path, text: str, keep_earlier: bool = False) -> None:
    with replacing(path, keep_earlier) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="backslashreplace")


def append_line(path: Path, line: str) -> None:
    make_folder(path.parent)
    with writing(path), path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")


def write_json(path: Path, value: object, keep_earlier: bool = False) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n", keep_earlier)


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())  # from bytes, json detects a BOM and UTF-16
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {first_line(error)}.") from error


def read_json_object(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json(path), dict):
        raise InputError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    """A JSON object whose `format_version` this release can read."""
    stored = read_json_object(path)
    require_version(path, stored.get("format_version"), newest)
    return stored
