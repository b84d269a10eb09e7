"""Stream the records of JSON Lines, or of a JSON array of any size."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from drafthead.data.readers.limits import MAX_RECORD, TOO_DEEP, TOO_LONG, within_limits
from drafthead.data.readers.records import Record, unwrap
from drafthead.data.readers.text import PIECE, numbered_lines
from drafthead.errors import InputError

DECODER = json.JSONDecoder(strict=False)  # allows a tab typed inside a string
GAP = re.compile(r"[\s,]*")


def json_records(pieces: Iterator[str], label: str, columns: Sequence[str]) -> Iterator[Record]:
    """Read by lines wherever the file allows it, since only then can a broken record be skipped."""
    head, size = [], 0
    for piece in pieces:
        head.append(piece)
        if (size := size + len(piece)) > 16 * PIECE:
            break
    start = "".join(head).strip()
    records = (_lines if _is_json_lines(start) else _values)(chain(head, pieces), label)
    try:
        opening = list(islice(records, 1))
    except InputError as error:
        if start.startswith("{") and TOO_LONG in str(error):
            hint = "if it wraps an array of records, save that array alone"
            raise InputError(f"{str(error).rstrip('.')}; {hint}.") from None
        raise
    opening += islice(records, 1)
    if len(opening) == 1 and (wrapped := unwrap(opening[0][1], columns)):
        opening = [(f"{label}, record {n}", value) for n, value in enumerate(wrapped, 1)]
    for place, value in chain(opening, records):
        yield place, within_limits(value)


def _is_json_lines(start: str) -> bool:
    filled = filter(None, map(str.strip, start.split("\n")))
    first, second, third, *_ = *islice(filled, 3), "", "", ""
    if first.startswith("[") and not second.startswith("["):
        return False
    if first.startswith("{") and _is_whole(second) and not third.startswith(("]", "}", ",")):
        return not (first.endswith(",") and _is_whole(first[:-1]))  # or the first line is cut off
    return not (first.endswith(("[", "{", ",")) or second.startswith(("}", ",")))


def _is_whole(text: str) -> bool:
    try:
        return isinstance(DECODER.decode(text), dict)
    except (ValueError, RecursionError):
        return False


def _lines(pieces: Iterator[str], label: str) -> Iterator[Record]:
    for number, line in numbered_lines(pieces, label):
        if line.strip():
            try:
                value = DECODER.decode(line.strip())
            except (ValueError, RecursionError) as error:
                value = InputError(_cause(error))
            yield f"{label}, line {number}", value


def _values(pieces: Iterator[str], label: str) -> Iterator[Record]:
    """The items of a top-level array, or the values of a file that simply strings them along."""
    window = _Window(pieces)
    in_array, number = False, 0
    while mark := window.next_mark():
        if mark == ("]" if in_array else "["):
            in_array = not in_array
            window.move_to(window.at + 1)
            continue
        number += 1
        place = f"{label}, line {window.line}, record {number}"
        try:
            value = window.take_value()
        except (ValueError, RecursionError) as error:
            raise InputError(f"{label}, line {window.line}: {_cause(error)}.") from None
        yield place, value
    if in_array:
        cause = InputError("the file is cut off before the closing ] of its array")
        yield f"{label}, line {window.line}", cause


class _Window:
    """The part of a file that is being parsed, with a position in it and that position's line."""

    def __init__(self, pieces: Iterator[str]) -> None:
        self.pieces, self.text, self.at, self.line = pieces, "", 0, 1

    def move_to(self, at: int) -> None:
        self.line += self.text.count("\n", self.at, at)
        self.at = at

    def next_mark(self) -> str:
        """The next character after any spaces and commas, or "" at the end of the file."""
        while True:
            gap = GAP.match(self.text, self.at)
            self.move_to(gap.end() if gap else self.at)
            if self.at < len(self.text) or not self._grow():
                return self.text[self.at : self.at + 1]

    def take_value(self) -> Any:
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                # The window may end inside a string, a literal or an escape such as \ud83d\ude00.
                cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if cut and len(self.text) - self.at > MAX_RECORD:
                    raise InputError(TOO_LONG) from None
                if not (cut and self._grow()):
                    self.move_to(error.pos)
                    raise
            else:
                self.move_to(end)
                return value

    def _grow(self) -> bool:
        """Drop what was parsed and double the rest, so that a long record takes linear time."""
        kept, more, size = self.text[self.at :], [], 0
        for piece in self.pieces:
            more.append(piece)
            size += len(piece)
            if size >= max(PIECE, len(kept)) or size + len(kept) > MAX_RECORD:
                break
        if size:
            self.text, self.at = kept + "".join(more), 0
        return size > 0


def _cause(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        gist = re.sub(r"( starting)? at$", "", error.msg)
        text = error.doc[error.pos : error.pos + 20]
        where = repr(text) if text else "the end"
        return f"this is not valid JSON ({gist[0].lower()}{gist[1:]} at {where})"
    if isinstance(error, RecursionError):
        return TOO_DEEP
    return str(error) if isinstance(error, InputError) else "a number has too many digits"
