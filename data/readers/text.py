"""Turn the bytes of a text file into lines, whatever its encoding and line ends."""

import codecs
import io
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from drafthead.data.readers.limits import MAX_RECORD, TOO_LONG
from drafthead.errors import InputError

PIECE = 1 << 16

# "surrogateescape" turns each byte that is not UTF-8 into one of these characters.
STRAY_BYTE = re.compile("[\udc80-\udcff]")
# Western text has its accents a few at a time, and no Ž after a small letter: that is é on old
# Macs. Either sign means another code page, which Windows-1252 would garble without an error.
OTHER_CODE_PAGE = re.compile("[\udcc0-\udcff]{4}|[\udc80-\udcff]{6}|[a-z][\udc88\udc8e]")
# Nor does it have Ã after a small letter, â€ or ðŸ, which are UTF-8 characters cut short.
CUT_CHARACTER = re.compile("[a-z][\udcc2\udcc3]|\udce2\udc80|\udcf0\udc9f")


def decode(stream: io.BufferedReader, label: str) -> Iterator[str]:
    """Lines that end in "\\n". A long one comes in pieces, since a JSON file may be one line."""
    encoding = _encoding(stream.peek(PIECE))
    errors = "surrogateescape" if encoding == "utf-8" else "surrogatepass"
    number, line_start = 1, True
    try:
        with io.TextIOWrapper(stream, encoding, errors) as text:
            while piece := text.readline(PIECE):
                if "\0" in piece:
                    raise InputError(
                        f"{label}, line {number}: a zero byte shows that this is not text."
                    )
                if line_start:  # not only the first line: joined files keep their byte-order marks
                    piece = piece.removeprefix("\ufeff")
                line_start = piece.endswith("\n")
                number += line_start
                yield piece if piece.isascii() or encoding != "utf-8" else _mend(piece)
    except UnicodeError:
        raise InputError(
            f"{label}, line {number}: the {encoding.upper()} text is cut off or damaged."
        ) from None


def numbered_lines(pieces: Iterable[str], label: str) -> Iterator[tuple[int, str]]:
    """Join the pieces into whole lines, counted from 1."""
    number, size, parts = 1, 0, []
    for piece in pieces:
        parts.append(piece)
        size += len(piece)
        if size > MAX_RECORD:
            raise InputError(f"{label}, line {number}: {TOO_LONG}.")
        if piece.endswith("\n"):
            yield number, "".join(parts)
            number, size, parts = number + 1, 0, []
    if parts:
        yield number, "".join(parts)


def _encoding(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # Without a mark, UTF-16 shows by the zero byte beside each ASCII character.
    if re.match(rb"([^\0]\0){2}", start):
        return "utf-16-le"
    return "utf-16-be" if re.match(rb"(\0[^\0]){2}", start) else "utf-8"


def _mend(piece: str) -> str:
    """Read as Windows-1252 what looks like it. Other stray bytes stay, and break their record."""
    stray = len(STRAY_BYTE.findall(piece))
    if not stray or OTHER_CODE_PAGE.search(piece) or CUT_CHARACTER.search(piece):
        return piece
    valid = len(piece) - len(piece.encode("ascii", "ignore")) - stray
    if stray > valid:  # otherwise it is damaged UTF-8
        with suppress(UnicodeDecodeError):
            return piece.encode("utf-8", "surrogateescape").decode("cp1252")
    return piece
