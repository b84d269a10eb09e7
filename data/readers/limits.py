"""How large and how deep a record may be, and how far a compressed file may expand."""

import gzip
import io
import math
from typing import Any

from drafthead.errors import InputError

MAX_RECORD = 32_000_000  # characters
MAX_NESTING = 100
MAX_EXPANSION = 500  # text compresses about 4 to 1, and gzip can reach 1,032 to 1
TOO_LONG = f"the record is longer than the limit of {MAX_RECORD:,} characters"
TOO_DEEP = f"the record is nested deeper than the limit of {MAX_NESTING} levels"


class RecordTooLongError(InputError):
    """A text record over MAX_RECORD. Its end was not found, so it cannot be skipped."""


def within_limits(value: Any) -> Any:
    """A parsed record, or the `InputError` that says which limit it is over."""
    level, size = [value], 0
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        nested = False
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, (dict, list, tuple)):
                nested = True
                below += item.values() if isinstance(item, dict) else item
        if not nested:
            return value if size <= MAX_RECORD else InputError(TOO_LONG)
        level = below
    return InputError(TOO_DEEP)


class BoundedGzip(io.RawIOBase):
    """A gzip file's content. It decompresses well ahead, to refuse a gzip bomb early."""

    def __init__(self, file: io.BufferedIOBase, label: str) -> None:
        self.file, self.label = file, label
        self.content, self.buffered = gzip.GzipFile(fileobj=file), io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self.buffered.readinto(buffer):
            return count
        self.buffered = io.BytesIO(self.content.read(MAX_RECORD + 1))
        compressed = self.file.tell() if self.file.seekable() else math.inf  # a pipe does not say
        if self.content.tell() > max(MAX_RECORD, MAX_EXPANSION * compressed):
            raise InputError(
                f"{self.label} expands to more than the limit of {MAX_EXPANSION} times its size; "
                "unpack it if it is really data."
            )
        return self.buffered.readinto(buffer)
