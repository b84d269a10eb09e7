"""Decode the bytes of a text file into lines."""

import io
import json
import logging
import math
from collections.abc import Iterable, Iterator

from charset_normalizer import from_bytes

from drafthead.data.readers.limits import MAX_RECORD, TOO_LONG, RecordTooLongError
from drafthead.errors import InputError

log = logging.getLogger(__name__)

CHUNK = 1 << 16  # characters
SAMPLE = 1 << 20  # the bytes from which an encoding is chosen
CANDIDATES = ["utf_8", "utf_16", "cp1252"]
MAX_MESS = math.inf  # charset-normalizer's default would refuse a short text such as "£5"
USE_ENCODING = "save the file as UTF-8, or name its encoding with encoding="


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"encoding must name a text encoding, such as utf-8 or cp1254, not {encoding!r}."
        ) from None


def decode(stream: io.BufferedReader, label: str, encoding: str | None) -> Iterator[str]:
    """Lines that end in "\\n". A long one comes in chunks, since a JSON file may be one line.

    A bad byte becomes a lone surrogate, so that only its own record is refused.
    """
    encoding = encoding or _choose_encoding(stream.peek(SAMPLE), label)
    errors = "surrogatepass" if b"\0" in "\n".encode(encoding) else "surrogateescape"
    number, line_start = 1, True
    try:
        with io.TextIOWrapper(stream, encoding, errors) as text:
            while chunk := text.readline(CHUNK):
                if "\0" in chunk:
                    raise InputError(
                        f"{label}, line {number}: a zero byte shows that this is not text, "
                        f"or not {encoding.upper()}."
                    )
                if line_start:  # not only the first line: concatenated files keep their BOMs
                    chunk = chunk.removeprefix("\ufeff")
                line_start = chunk.endswith("\n")
                number += line_start
                yield chunk
    except UnicodeError:
        raise InputError(
            f"{label}, line {number}: the {encoding.upper()} text is cut off or damaged."
        ) from None


def numbered_lines(chunks: Iterable[str], label: str) -> Iterator[tuple[int, str]]:
    """Join the chunks into whole lines, counted from 1."""
    number, size, parts = 1, 0, []
    for chunk in chunks:
        parts.append(chunk)
        size += len(chunk)
        if size > MAX_RECORD:
            raise RecordTooLongError(f"{label}, line {number}: {TOO_LONG}.")
        if chunk.endswith("\n"):
            yield number, "".join(parts)
            number, size, parts = number + 1, 0, []
    if parts:
        yield number, "".join(parts)


def _choose_encoding(sample: bytes, label: str) -> str:
    # Text with any UTF-8 character stays UTF-8: otherwise one bad byte could garble every record.
    if sample.decode("utf-8", "ignore").isascii() and b"\0" not in sample:
        uncut = sample[: SAMPLE - 3]  # the sample may end inside a character
        match = from_bytes(uncut, cp_isolation=CANDIDATES, threshold=MAX_MESS).best()
        if match and match.encoding == "cp1252":
            log.warning(
                "%s is not Unicode, so it is read as Windows-1252. If its letters come out wrong, "
                "name its code page with encoding=, such as encoding=cp1254.",
                label,
            )
            return "cp1252"
    return json.detect_encoding(sample)  # UTF-8, UTF-16 or UTF-32
