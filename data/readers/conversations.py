"""The one reader for training data and benchmark prompts."""

import hashlib
import json
import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from drafthead.data.readers.files import file_digest, file_records, list_files, suffix_of
from drafthead.data.readers.hub import hub_records, hub_revision, is_hub_name
from drafthead.data.readers.records import Conversation, Record, conversation_of
from drafthead.data.readers.text import check_encoding
from drafthead.errors import InputError

log = logging.getLogger(__name__)

FOUND, EMPTY, BROKEN = "conversation", "empty conversation", "broken record"


def read_conversations(
    source: str | os.PathLike[str],
    *,
    split: str | None = None,
    subset: str | None = None,
    columns: Sequence[str] | None = None,
    skip_broken: bool = False,
    encoding: str | None = None,
) -> Iterator[Conversation]:
    """Stream the conversations of a file, a folder of files, or a Hub data set ("owner/name").

    `split` and `subset` choose a part of a Hub data set or of a folder. `columns` names the prompt
    column, then optionally the answer column, where they are not recognised. `encoding` is a
    Python codec such as "cp1254", for text files. A broken record raises `InputError` unless
    `skip_broken` is set. What was skipped is logged once, at the end.
    """
    return read_counting(source, split, subset, columns, skip_broken, encoding, Counter())


def read_counting(
    source: str | os.PathLike[str],
    split: str | None,
    subset: str | None,
    columns: Sequence[str] | None,
    skip_broken: bool,
    encoding: str | None,
    counts: Counter[str],
) -> Iterator[Conversation]:
    """`read_conversations`, which counts each record as FOUND, EMPTY or BROKEN."""
    name, columns = os.fspath(source), _column_names(columns)
    if encoding is not None:
        check_encoding(encoding)
    if is_hub_name(source):
        records = hub_records(name, split, subset)
    else:
        files = list_files(name, split, subset)
        records = (
            record
            for label, path in files
            for record in file_records(path, label, columns, encoding)
        )
    return _conversations(name, records, columns, skip_broken, counts)


def source_fingerprint(
    source: str | os.PathLike[str], *, split: str | None = None, subset: str | None = None
) -> str:
    """A cache key: a hash of the files' bytes, or of a Hub data set's name, part and revision."""
    name = os.fspath(source)
    if is_hub_name(source):
        parts = [name, subset, split, hub_revision(name, split, subset)]
    else:
        parts = [file_digest(path, label) for label, path in list_files(name, split, subset)]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def source_suffixes(source: str, split: str | None, subset: str | None) -> list[str]:
    """For a cache key too: the same bytes are read differently under another suffix."""
    files = [] if is_hub_name(source) else list_files(source, split, subset)
    return [suffix_of(path) for _, path in files]


def _column_names(columns: Sequence[str] | None) -> list[str]:
    names = columns.split(",") if isinstance(columns, str) else columns or []
    if not isinstance(names, Sequence) or len(names) > 2:
        raise InputError(
            f"columns takes the prompt column and optionally the answer column, not {columns!r}."
        )
    return [str(name) for name in names]


def _conversations(
    name: str,
    records: Iterable[Record],
    columns: list[str],
    skip_broken: bool,
    counts: Counter[str],
) -> Iterator[Conversation]:
    first_error = ""
    with suppress(GeneratorExit):  # a caller who stops early still gets the warning
        for place, record in records:
            try:
                conversation = conversation_of(record, place, columns)
            except InputError as cause:
                if not skip_broken:
                    raise InputError(f"{place}: {cause}.") from None
                counts[BROKEN] += 1
                first_error = first_error or f" (the first is {place}: {cause})"
                continue
            if _is_empty(conversation):
                counts[EMPTY] += 1
            else:
                counts[FOUND] += 1
                yield conversation

    kinds = [(counts[kind], kind) for kind in (EMPTY, BROKEN) if counts[kind]]
    skipped = " and ".join(f"{n} {kind}{'s' * (n > 1)}" for n, kind in kinds) + first_error
    if not counts[FOUND]:
        raise InputError(f"{name} holds no conversations{', only ' if skipped else ''}{skipped}.")
    if skipped:
        log.warning("%s: skipped %s.", name, skipped)


def _is_empty(conversation: Conversation) -> bool:
    return not any(conversation.loss_mask or ()) and not any(
        message["content"].strip() or "reasoning_content" in message or "tool_calls" in message
        for message in conversation.messages
        if message["role"] != "system"
    )
