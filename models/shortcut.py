"""Starting without transformers, whose import takes as long as all the rest of a start-up.

What it made of a checkpoint's config and tokenizer is noted in the user's cache folder, under a
hash of their files and the libraries' versions. A later process works from the note.
"""

import hashlib
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import version
from importlib.util import find_spec
from logging.handlers import BufferingHandler
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from drafthead.errors import InputError
from drafthead.files import read_json_object, write_json
from drafthead.models.native.rope import UNSCALED
from drafthead.models.noted import NotedTokenizer, note_of

FORMAT_VERSION = 1  # raise it when `read_config` changes, too: a note has passed its checks
DESCRIBING = ("*.json", "*.jinja", "*.txt", "*.model", "*token*", "additional_chat_templates/*")
MOST_BYTES = 1 << 27  # of those files; more is a data set in the folder, and too slow to hash


class Description(NamedTuple):
    """All of a native model that comes from transformers."""

    config: Any
    tokenizer: Any
    generation_fields: list[str]


def by_note(folder: Path, describe: Callable[[], Description]) -> Description:
    """What `describe` gives for this folder, from an earlier process's note if there is one."""
    if "transformers" in sys.modules or not (path := _note_path(folder)):  # nothing to save
        return describe()
    if noted := _read(path):
        return noted
    with _warnings() as warnings:
        described = describe()
    if not warnings:  # or the next start would not give them
        _write(path, described)
    return described


def _note_path(folder: Path) -> Path | None:
    versions = [FORMAT_VERSION, *map(version, ("transformers", "tokenizers", "jinja2"))]
    # transformers chooses some tokenizers by a name like the Hub's, and some by this package.
    choosing = ["" if folder.is_absolute() else str(folder), bool(find_spec("mistral_common"))]
    digest = hashlib.sha256(json.dumps([versions, choosing]).encode())
    try:
        paths = {path for pattern in DESCRIBING for path in folder.glob(pattern) if path.is_file()}
        if sum(path.stat().st_size for path in paths) > MOST_BYTES:
            return None
        for path in sorted(paths):
            digest.update(os.fsencode(path.relative_to(folder)))
            digest.update(hashlib.sha256(path.read_bytes()).digest())
        caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        home = Path(os.environ.get("DRAFTHEAD_CACHE") or caches / "drafthead").expanduser()
    except (OSError, RuntimeError):
        return None
    return home / f"{digest.hexdigest()[:24]}.json"


@contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    """Those that transformers logs within."""
    logger, handler = logging.getLogger("transformers"), BufferingHandler(1 << 30)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)


def _read(path: Path) -> Description | None:
    """None if it is absent or damaged."""
    with suppress(Exception):  # which is all that `tokenizers` raises
        note = read_json_object(path)
        if note.pop("checksum") == _checksum(note):
            config = SimpleNamespace(**note["config"])
            return Description(config, NotedTokenizer(note), note["generation_fields"])
    return None


def _write(path: Path, described: Description) -> None:
    """Unless the note would give other results than transformers, or cannot be written."""
    config, tokenizer, fields = described
    is_unscaled = config.rope_parameters.get("rope_type", "default") in UNSCALED
    if is_unscaled and (note := note_of(tokenizer)):
        note |= {"config": config.to_dict(), "generation_fields": fields}
        with suppress(InputError, TypeError, ValueError):
            note = json.loads(json.dumps({"format_version": FORMAT_VERSION, **note}))
            write_json(path, note | {"checksum": _checksum(note)})


def _checksum(note: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(note).encode()).hexdigest()
