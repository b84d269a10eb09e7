"""The texts written so far, kept on disk so that an interrupted run can resume."""

import hashlib
import json
import logging
import math
import shutil
import time
import uuid
from array import array
from pathlib import Path

from drafthead.decoding.batch import Request
from drafthead.files import append_line

log = logging.getLogger(__name__)

FORMAT_VERSION = 1  # part of every key, so that the texts of another version are never used
SAVE_SECONDS = 1.0  # appending to a file can take as long as a step does


class Journal:
    """A folder of JSON lines, each a key and its tokens, with one file for each process."""

    def __init__(self, folder: Path, *older: Path) -> None:
        """The texts in the `older` folders are only read."""
        self.folder, self.path = folder, folder / f"{uuid.uuid4().hex}.jsonl"
        self.saved: dict[str, array[int]] = {}
        self.unsaved: list[str] = []
        self._saved_at = -math.inf
        for each in dict.fromkeys([folder, *older]):
            for path in each.glob("*.jsonl"):
                self._read(path)
        if self.saved:
            log.info("Resuming with the %s texts in %s.", f"{len(self.saved):,}", folder.parent)

    def _read(self, path: Path) -> None:
        try:
            with path.open("rb") as lines:
                for line in lines:
                    key, tokens = json.loads(line)
                    self.saved[key] = array("i", tokens)
        except (OSError, ValueError, TypeError, OverflowError):
            pass  # a kill cut the last line short; whatever is missing is written again

    def find(self, request: Request, temperature: float) -> list[int] | None:
        tokens = self.saved.get(_key(request, temperature)) if self.saved else None
        return None if tokens is None else tokens.tolist()

    def add(self, request: Request, temperature: float, tokens: list[int]) -> None:
        self.unsaved.append(json.dumps([_key(request, temperature), tokens], separators=(",", ":")))

    def save(self) -> None:
        if self.unsaved:
            append_line(self.path, "\n".join(self.unsaved))
            self.unsaved.clear()
            self._saved_at = time.monotonic()

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= SAVE_SECONDS:
            self.save()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)  # another process may be deleting it too


def _key(request: Request, temperature: float) -> str:
    """A hash of all that decides a text, given the model."""
    settings = f"{FORMAT_VERSION} {request.max_new_tokens} {request.seed} {temperature} "
    return hashlib.sha256(settings.encode() + array("i", request.prompt)).hexdigest()[:24]
