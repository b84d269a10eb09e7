"""Stream the records of JSON Lines, or of a JSON array of any size.

An array is parsed an item at a time by the standard library's `raw_decode`. ijson gives up on
the whole file at one bad byte or NaN, and its errors have no line number.
"""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from drafthead.data.readers.limits import (
    MAX_RECORD,
    TOO_DEEP,
    TOO_LONG,
    RecordTooLongError,
    within_limits,
)
from drafthead.data.readers.records import Record, unwrap
from drafthead.data.readers.text import CHUNK, numbered_lines
from drafthead.errors import InputError

DECODER = json.JSONDecoder(strict=False)  # allows a tab typed inside a string
GAP = re.compile(r"[\s,]*")
OPEN_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+\\?\Z', re.DOTALL)
LONGEST_TOKEN = 16  # other than a string or a number: -Infinity, or an escape like \ud83d\ude00


def json_records(chunks: Iterator[str], label: str, columns: Sequence[str]) -> Iterator[Record]:
    """Read by lines wherever the file allows it, since only then can a broken record be skipped."""
    head, size = [], 0
    for chunk in chunks:
        head.append(chunk)
        if (size := size + len(chunk)) > 16 * CHUNK:
            break
    start = "".join(head).strip()
    records = (_lines if _is_json_lines(start) else _values)(chain(head, chunks), label)
    try:
        first = list(islice(records, 1))
    except RecordTooLongError as error:
        if start.startswith("{"):
            hint = "if it wraps an array of records, save that array alone"
            raise InputError(f"{str(error).rstrip('.')}; {hint}.") from None
        raise
    first += islice(records, 1)
    if len(first) == 1 and (wrapped := unwrap(first[0][1], columns)):
        first = [(f"{label}, record {n}", value) for n, value in enumerate(wrapped, 1)]
    for place, value in chain(first, records):
        yield place, within_limits(value)


def _is_json_lines(start: str) -> bool:
    """Judged by the first three lines that are not blank, any of which may be a broken record."""
    filled = filter(None, map(str.strip, start.split("\n")))
    first, second, third, *_ = *islice(filled, 3), "", "", ""
    if first.startswith("[") and not second.startswith("["):
        return False
    if first.startswith("{") and _is_object(second) and not third.startswith(("]", "}", ",")):
        return not (first.endswith(",") and _is_object(first[:-1]))  # or the first line is cut off
    return not (first.endswith(("[", "{", ",")) or second.startswith(("}", ",")))


def _is_object(text: str) -> bool:
    try:
        return isinstance(DECODER.decode(text), dict)
    except (ValueError, RecursionError):
        return False


def _lines(chunks: Iterator[str], label: str) -> Iterator[Record]:
    for number, line in numbered_lines(chunks, label):
        if line.strip():
            try:
                value = DECODER.decode(line.strip())
            except (ValueError, RecursionError) as error:
                value = InputError(_cause(error))
            yield f"{label}, line {number}", value


def _values(chunks: Iterator[str], label: str) -> Iterator[Record]:
    """The items of a top-level array, or concatenated JSON values."""
    buffer = _Buffer(chunks)
    in_array, number = False, 0
    while character := buffer.next_character():
        if character == ("]" if in_array else "["):
            in_array = not in_array
            buffer.move_to(buffer.position + 1)
            continue
        number += 1
        place = f"{label}, line {buffer.line}, record {number}"
        try:
            value = buffer.parse_value()
        except RecordTooLongError:
            raise RecordTooLongError(f"{label}, line {buffer.line}: {TOO_LONG}.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{label}, line {buffer.line}: {_cause(error)}.") from None
        yield place, value
    if in_array:
        cause = InputError("the file is cut off before the closing ] of its array")
        yield f"{label}, line {buffer.line}", cause


class _Buffer:
    """The part of a file that is being parsed, with a position in it and that position's line."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.chunks, self.text, self.position, self.line = chunks, "", 0, 1

    def move_to(self, position: int) -> None:
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def next_character(self) -> str:
        """The next character after any spaces and commas, or "" at the end of the file."""
        while True:
            gap = GAP.match(self.text, self.position)
            self.move_to(gap.end() if gap else self.position)
            if self.position < len(self.text) or not self._grow():
                return self.text[self.position : self.position + 1]

    def parse_value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.position)
            except json.JSONDecodeError as error:
                near_end = error.pos > len(self.text) - LONGEST_TOKEN
                cut = near_end or OPEN_STRING.match(self.text, error.pos)  # by the buffer's end
                if cut and len(self.text) - self.position > MAX_RECORD:
                    raise RecordTooLongError from None
                if not (cut and self._grow()):
                    self.move_to(error.pos)
                    raise
            else:
                self.move_to(end)
                return value

    def _grow(self) -> bool:
        """Drop what was parsed and double the rest, so that a long record takes linear time."""
        kept, more, size = self.text[self.position :], [], 0
        for chunk in self.chunks:
            more.append(chunk)
            size += len(chunk)
            if size >= max(CHUNK, len(kept)) or size + len(kept) > MAX_RECORD:
                break
        if size:
            self.text, self.position = kept + "".join(more), 0
        return size > 0


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        gist = re.sub(r"( starting)? at$", "", error.msg)
        text = error.doc[error.pos : error.pos + 20]
        where = repr(text) if text else "the end"
        return f"this is not valid JSON ({gist[0].lower()}{gist[1:]} at {where})"
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return "a number has too many digits"
