"""The one reader for training data and benchmark prompts."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

from drafthead.data.hub import hub_records, hub_revision, is_hub_name
from drafthead.data.records import file_digest, file_records, list_files
from drafthead.data.schemas import Record, category_of, messages_of
from drafthead.errors import InputError

__all__ = ["Conversation", "read_conversations", "source_fingerprint"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Conversation:
    """One record of a data set, whatever shape it had there."""

    messages: list[dict[str, str]]  # "role" (system, user, assistant or tool) and "content"
    category: str | None
    place: str  # such as "chats.jsonl, line 3"


def read_conversations(
    source: str | os.PathLike[str],
    *,
    split: str | None = None,
    subset: str | None = None,
    columns: Sequence[str] | None = None,
    skip_broken: bool = False,
) -> Iterator[Conversation]:
    """Stream the conversations of a file, a folder of files, or a Hub data set ("owner/name").

    `split` and `subset` choose a part of a Hub data set or of a folder. `columns` names the prompt
    column, then optionally the answer column, where they are not recognised. A broken record
    raises `InputError` unless `skip_broken` is set. What was skipped is logged once, at the end.
    """
    name, named = os.fspath(source), _column_names(columns)
    if is_hub_name(source):
        records = hub_records(name, split, subset)
    else:
        files = list_files(name, split, subset)
        records = (record for label, path in files for record in file_records(path, label, named))
    return _conversations(name, records, named, skip_broken)


def source_fingerprint(
    source: str | os.PathLike[str], *, split: str | None = None, subset: str | None = None
) -> str:
    """A cache key: a hash of the files' bytes, or of a Hub data set's name, part and revision."""
    name = os.fspath(source)
    if is_hub_name(source):
        parts = [name, subset, split, hub_revision(name)]
    else:
        parts = [file_digest(path, label) for label, path in list_files(name, split, subset)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _column_names(columns: Sequence[str] | None) -> list[str]:
    names = columns.split(",") if isinstance(columns, str) else columns or []
    if not isinstance(names, Sequence) or len(names) > 2:
        raise InputError(
            f"columns takes the prompt column and optionally the answer column, not {columns!r}."
        )
    return [str(name) for name in names]


def _conversations(
    name: str, records: Iterable[Record], columns: list[str], skip_broken: bool
) -> Iterator[Conversation]:
    found = empty = broken = 0
    first_fault = ""
    with suppress(GeneratorExit):  # a caller who stops early still hears of what was skipped
        for place, record in records:
            try:
                messages = messages_of(record, columns)
            except InputError as cause:
                if not skip_broken:
                    raise InputError(f"{place}: {cause}.") from None
                broken += 1
                first_fault = first_fault or f" (the first is {place}: {cause})"
                continue
            if any(m["content"].strip() for m in messages if m["role"] != "system"):
                found += 1
                yield Conversation(messages, category_of(record), place)
            else:
                empty += 1

    counts = ((empty, "empty conversation"), (broken, "broken record"))
    skipped = " and ".join(f"{n} {what}{'s' * (n > 1)}" for n, what in counts if n) + first_fault
    if not found:
        raise InputError(f"{name} holds no conversations{', only ' if skipped else ''}{skipped}.")
    if skipped:
        log.warning("%s: skipped %s.", name, skipped)
