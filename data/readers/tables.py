"""Stream the rows of a CSV or TSV file, finding its separator and its header.

The `csv` module parses the rows. Its `Sniffer` cannot find a header below a title.
"""

import csv
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

from drafthead.data.readers.fields import key_of
from drafthead.data.readers.limits import MAX_RECORD, TOO_LONG
from drafthead.data.readers.records import KNOWN_KEYS, Record, check_names
from drafthead.errors import InputError

HEADER_LINES = 50  # how far down the header may stand
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\0"  # in a file of one column, a comma is text


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]
    known: int  # how many of the names mean something to the reader


class _FatalRowError(InputError):
    """The next row cannot be found after this error, so it cannot be skipped."""


def has_tab_header(lines: Sequence[str], columns: Sequence[str]) -> bool:
    header = _find_header(lines, columns, "\t")
    return header is not None and len(header.names) > 1 and header.known > 0


def table_records(lines: Iterator[str], label: str, columns: Sequence[str]) -> Iterator[Record]:
    head = list(islice(lines, HEADER_LINES))
    header = _find_header(head, columns, SEPARATORS)
    if header is None:
        return
    names = [name.strip() for name in header.names]
    try:
        check_names(names, columns)
    except InputError as error:
        raise InputError(f"{label}, line {header.line}: {error}.") from None

    separator = header.separator if len(names) > 1 else NO_SEPARATOR
    padded = all(name.startswith(" ") for name in header.names[1:]) and len(names) > 1
    width = max(i for i, name in enumerate(names, 1) if name)
    body = chain(head[header.line :], lines)
    for number, cells in _rows(body, header.line + 1, separator, padded):
        place = f"{label}, line {number}"
        if isinstance(cells, _FatalRowError):
            raise InputError(f"{place}: {cells}.")
        if isinstance(cells, InputError):
            yield place, cells
        elif any(cell.strip() for cell in cells[width:]):
            cause = f"the row has more cells than the header's {width}"
            yield place, InputError(f"{cause}; put quotes around a cell that holds {separator!r}")
        elif "".join(cells).strip() not in ("", "```") and [c.strip() for c in cells] != names:
            # Not a blank row, the end of a pasted code block, or the header of a concatenated file.
            yield place, dict(zip(names, cells + [""] * width, strict=False))


def _find_header(lines: Sequence[str], columns: Sequence[str], separators: str) -> _Header | None:
    """The first line with the most known names or, where none has any, with several cells."""
    wanted = {key_of(name) for name in columns} or KNOWN_KEYS
    headers = []
    for separator in separators:
        widest = 0
        for number, cells in _rows(lines, 1, separator, padded=False):
            if isinstance(cells, InputError) or not (filled := sum(bool(c.strip()) for c in cells)):
                continue
            # Keys ignore punctuation, so ";prompt" would pass for a name under the wrong separator.
            clean = [cell for cell in cells if cell == cell.strip(SEPARATORS)]
            known = len(wanted.intersection(map(key_of, clean)))
            # Below a row as full as its own, one known word (such as "user") is only data.
            if columns or known > 1 or filled > widest or widest == 1:
                header = _Header(number, separator, cells, known)
                headers.append(((known, filled > 1 and not known, -number), header))
            widest = max(widest, filled)
    if named := [header for _, header in headers if header.known]:
        # Under another separator, a table inside a quoted cell could pass for the header.
        first = min(named, key=lambda header: (header.line, -header.known))
        starts = {number for number, _ in _rows(lines, 1, first.separator, padded=True)}
        headers = [(rank, header) for rank, header in headers if header.line in starts]
    return max(headers, key=lambda ranked: ranked[0])[1] if headers else None


def _rows(
    lines: Iterable[str], first: int, separator: str, padded: bool
) -> Iterator[tuple[int, list[str] | InputError]]:
    """Each row's first line and its cells. Quoting is strict, or one quote could swallow rows."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))  # csv has only a global setting
    last_line, size, at_end = "", 0, False

    def source() -> Iterator[str]:
        nonlocal last_line, size, at_end
        for last_line in lines:
            if (size := size + len(last_line)) > MAX_RECORD:
                raise _FatalRowError(TOO_LONG)
            yield last_line
        at_end = True

    reader = csv.reader(source(), delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        before, size = reader.line_num, 0
        cells: list[str] | InputError
        try:
            cells = next(reader)
        except StopIteration:
            return
        except _FatalRowError as error:
            cells = error
        except csv.Error:
            one_line = reader.line_num == before + 1
            if at_end:
                cells = (InputError if one_line else _FatalRowError)(
                    "a quote opens a cell and never closes"
                )
            elif separator in ("\t", NO_SEPARATOR) and one_line:
                cells = last_line.rstrip("\n").split(separator)  # such files often have no quoting
            else:
                span = "" if one_line else f" (this row runs to line {first + reader.line_num - 1})"
                cells = InputError(f'a quote inside a quoted cell must be doubled, as ""{span}')
        yield first + before, cells
