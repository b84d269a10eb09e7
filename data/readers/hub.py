"""Stream the records of a data set on the Hugging Face Hub."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drafthead.data.readers.files import DATA_SUFFIXES, suffix_of
from drafthead.data.readers.parquet import arrow_record
from drafthead.data.readers.records import Record
from drafthead.errors import InputError, first_line


def is_hub_name(source: str | os.PathLike[str]) -> bool:
    """Whether this is "owner/name", with nothing about it that suggests a path."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]{0,99}/[\w.-]{1,100}", source):
        return False
    path = Path(source)
    return not path.parent.is_dir() and suffix_of(path) not in DATA_SUFFIXES


def hub_revision(name: str) -> str | None:
    """The data set's latest commit, or None where the Hub does not say."""
    import huggingface_hub

    try:
        return huggingface_hub.dataset_info(name, timeout=10).sha
    except Exception:  # reading the data set is what reports the cause
        return None


def hub_records(name: str, split: str | None, subset: str | None) -> Iterator[Record]:
    """Open the data set now, so that a wrong name fails at once, and stream its rows later."""
    import datasets

    try:
        splits = datasets.load_dataset(name, subset, streaming=True)
    except Exception as error:  # datasets passes on the errors of many libraries
        raise InputError(_why_not_opened(name, error)) from error
    if split is None:
        split = next(iter(splits)) if len(splits) == 1 else "train"
    if split not in splits:
        raise InputError(
            f"{name} has no split {split!r}; choose one of {', '.join(splits)} with split=."
        )
    return _rows(splits[split], f"{name}, split {split}")


def _why_not_opened(name: str, error: Exception) -> str:
    # A missing or unknown subset is a plain ValueError, which only its text tells apart.
    subsets = re.search(r"(?:available configs|Available): \[(.*?)\]", str(error))
    if subsets:
        return f"{name} has the subsets {subsets[1]}; choose one with subset=."
    cause = first_line(error).replace(". ", "; ")
    return f"{name} is not a file or folder here, and could not be opened on the Hub ({cause})."


def _rows(rows: Any, label: str) -> Iterator[Record]:
    number = 0
    try:
        for number, row in enumerate(rows, 1):
            yield f"{label}, row {number}", arrow_record(row)
    except Exception as error:
        raise InputError(
            f"{label}, row {number + 1}: the Hub's stream failed ({first_line(error)})."
        ) from error
