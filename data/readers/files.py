"""Find the data files of a path, and stream the records of each by its format."""

import gzip
import hashlib
import io
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from drafthead.data.readers.json_records import json_records
from drafthead.data.readers.limits import BoundedGzip
from drafthead.data.readers.parquet import parquet_records
from drafthead.data.readers.records import Record
from drafthead.data.readers.tables import HEADER_LINES, has_tab_header, table_records
from drafthead.data.readers.text import SAMPLE, decode, numbered_lines
from drafthead.errors import InputError, first_line

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}
READ_SUFFIXES = JSON_SUFFIXES | {".parquet", ".csv", ".tsv", ".txt"}
DATA_SUFFIXES = READ_SUFFIXES | {".xlsx", ".xls", ".ods", ".arrow", ".zip", ".zst", ".bz2", ".xz"}
NOT_DATA = re.compile(
    r"\.|~\$|__MACOSX$|(readme|licen[cs]e|dataset_infos?|dataset_dict|state)\.", re.IGNORECASE
)
FOREIGN_FORMATS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"\xfd7zXZ": "an xz archive",
    b"BZh9": "a bzip2 archive",
    b"\xff\xff\xff\xff": "an Arrow file",
}


def suffix_of(path: Path) -> str:
    """The suffix that names the format: ".jsonl" for "Chats.JSONL.gz"."""
    return Path(path.name.lower().removesuffix(".gz")).suffix or path.suffix.lower()


def list_files(source: str, split: str | None, subset: str | None) -> list[tuple[str, Path]]:
    """The files to read, in order, each with its label for error messages."""
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises for an unknown user)
    with reading(source):
        if not source or not path.exists():
            hint = " (a Hub data set is written owner/name)" if source.isidentifier() else ""
            raise InputError(f"There is no file or folder {source!r}{hint}.")
        if not path.is_dir():
            return [(path.name, path)]
        names = sorted(
            file.relative_to(path)
            for file in path.rglob("*")
            if suffix_of(file) in READ_SUFFIXES and not file.is_dir()
        )
    names = [name for name in names if not any(map(NOT_DATA.match, name.parts))]
    if not names:
        raise InputError(f"The folder {source} holds no JSON, Parquet, CSV, TSV or text files.")
    for option, word in (("subset", subset), ("split", split)):
        if word is not None:
            pattern = re.compile(rf"(?<![a-z]){re.escape(str(word))}(?![a-z])", re.IGNORECASE)
            names = [name for name in names if pattern.search(name.as_posix())]
            if not names:
                raise InputError(f"No file in the folder {source} is named for {option}={word}.")
    return [((path.name / name).as_posix(), path / name) for name in names]


def file_digest(path: Path, label: str) -> str:
    with reading(label), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def file_records(
    path: Path, label: str, columns: Sequence[str], encoding: str | None
) -> Iterator[Record]:
    """The content decides the format where it can, because files are often misnamed."""
    with reading(label), io.BufferedReader(io.FileIO(path), SAMPLE) as file:
        compressed = file.peek(2).startswith(b"\x1f\x8b")
        stream: Any = io.BufferedReader(BoundedGzip(file, label), SAMPLE) if compressed else file
        start, suffix = stream.peek(8), suffix_of(path)
        for magic, kind in FOREIGN_FORMATS.items():
            if start.startswith(magic):
                raise InputError(f"{label} is {kind}; unpack it or save it as CSV or JSONL.")
        if start.startswith(b"PAR1") or suffix == ".parquet":
            file.seek(0)  # Parquet is read from its end, which `BoundedGzip` cannot do
            seekable = gzip.GzipFile(fileobj=file) if compressed else file
            yield from parquet_records(seekable, label, columns)
        else:
            yield from _text_records(decode(stream, label, encoding), label, suffix, columns)


@contextmanager
def reading(label: str) -> Iterator[None]:
    """Turn an I/O or decompression error into an `InputError` that names the file."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or first_line(error)
        raise InputError(f"{label} cannot be read ({cause}).") from error


def _text_records(
    chunks: Iterator[str], label: str, suffix: str, columns: Sequence[str]
) -> Iterator[Record]:
    head = list(islice(chunks, HEADER_LINES))
    opening, chunks = "".join(chunk.lstrip()[:80] for chunk in head), chain(head, chunks)
    if opening.startswith("version https://git-lfs"):
        raise InputError(f"{label} is a Git LFS pointer; fetch its data with `git lfs pull`.")
    if suffix in JSON_SUFFIXES or re.match(r'(\[\s*)*\{\s*"', opening):
        return json_records(chunks, label, columns)
    lines = numbered_lines(chunks, label)
    # Excel gives its tab-separated files the suffix .txt.
    if suffix == ".txt" and not has_tab_header(head, columns):
        return ((f"{label}, line {n}", line.strip()) for n, line in lines if line.strip())
    return table_records((line for _, line in lines), label, columns)
