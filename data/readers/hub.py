"""Stream the records of a Hugging Face Hub data set, and cache them for offline runs.

`datasets` keeps nothing of a stream, and without streaming it downloads every split in full. So
the rows that were read are cached here, in shards, beside the name of the last known revision.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, count, islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

from drafthead.data.readers.files import DATA_SUFFIXES, reading, suffix_of
from drafthead.data.readers.parquet import arrow_record
from drafthead.data.readers.records import Record
from drafthead.errors import InputError, first_line
from drafthead.files import replacing, write_text

CACHE_FOLDER = "drafthead/rows-v1"  # the version covers SHARD_ROWS too
SHARD_ROWS = 500  # a shorter shard is the split's last


def is_hub_name(source: str | os.PathLike[str]) -> bool:
    """Whether this is "owner/name", with nothing about it that suggests a path."""
    if not isinstance(source, str) or not re.fullmatch(r"\w[\w.-]{0,99}/[\w.-]{1,100}", source):
        return False
    path = Path(source)
    return not path.parent.is_dir() and suffix_of(path) not in DATA_SUFFIXES


def hub_revision(name: str, split: str | None, subset: str | None) -> str | None:
    """The data set's latest commit or, if the Hub does not answer, the last one that it gave."""
    import huggingface_hub

    path = _cache_folder(name, split, subset) / "revision"
    with reading(str(path)):
        last = path.read_text("utf-8") if path.exists() else None
    try:
        latest = huggingface_hub.dataset_info(name, timeout=10).sha
    except Exception:  # its HTTP client differs between versions; opening reports the cause
        return last
    if latest and latest != last:
        with suppress(InputError):  # where the cache is read-only, the rows are only streamed
            write_text(path, latest)
    return latest


def hub_records(name: str, split: str | None, subset: str | None) -> Iterator[Record]:
    """A wrong name, split or subset fails at this call."""
    revision = hub_revision(name, split, subset)
    stream = partial(_stream, name, split, subset, revision)
    folder = _cache_folder(name, split, subset)
    rows = _cached(stream, folder / revision) if revision and folder.is_dir() else stream(0)
    first = list(islice(rows, 1))
    return ((place, arrow_record(row)) for place, row in chain(first, rows))


def _cache_folder(name: str, split: str | None, subset: str | None) -> Path:
    from huggingface_hub import constants

    part = quote(f"{name}--{subset or ''}--{split or ''}".replace("/", "--", 1), safe="")
    return Path(constants.HF_ASSETS_CACHE, CACHE_FOLDER, part)


def _cached(stream: Callable[[int], Iterator[Record]], folder: Path) -> Iterator[Record]:
    """Rows from the shards in `folder`. `stream(start)` is opened only for a missing shard."""
    rows = None
    for start in count(0, SHARD_ROWS):
        shard = folder / f"{start}.jsonl"
        if shard.exists():
            rows = None  # an open stream falls behind
        else:
            rows = rows or stream(start)
            with replacing(shard) as scratch, scratch.open("w", encoding="utf-8") as file:
                for record in islice(rows, SHARD_ROWS):
                    file.write(json.dumps(record, default=_json_stand_in) + "\n")
        size = 0
        with reading(str(shard)), shard.open("rb") as lines:
            for line in lines:
                try:
                    place, row = json.loads(line)
                except ValueError:
                    raise InputError(
                        f"The cached rows in {shard} are damaged; delete it."
                    ) from None
                size += 1
                yield place, row
        if size < SHARD_ROWS:
            return


def _json_stand_in(value: object) -> object:
    """A date or a decimal as text. Images and other bytes are never read, so they are left out."""
    return {"bytes": len(value)} if isinstance(value, bytes) else str(value)


def _stream(
    name: str, split: str | None, subset: str | None, revision: str | None, start: int
) -> Iterator[Record]:
    import datasets

    try:
        splits = datasets.load_dataset(name, subset, revision=revision, streaming=True)
    except Exception as error:  # datasets passes on the errors of many libraries
        raise _open_error(name, subset, revision, start, error) from error
    if split is None:
        split = next(iter(splits)) if len(splits) == 1 else "train"
    if split not in splits:
        raise InputError(
            f"{name} has no split {split!r}; choose one of {', '.join(splits)} with split=."
        )
    yield from islice(_numbered(splits[split], f"{name}, split {split}"), start, None)


def _open_error(
    name: str, subset: str | None, revision: str | None, cached: int, error: Exception
) -> InputError:
    cause = first_line(error).replace(". ", "; ")
    if cached:
        return InputError(
            f"Only {cached:,} rows of {name} are cached, and it could not be opened on the Hub "
            f"({cause})."
        )
    # For a missing or unknown subset, datasets raises a plain ValueError.
    subsets = _subsets(name, revision) if type(error) is ValueError else []
    if len(subsets) > (subset is None) and subset not in subsets:
        listed = ", ".join(map(repr, subsets))
        return InputError(f"{name} has the subsets {listed}; choose one with subset=.")
    return InputError(
        f"{name} is not a file or folder here, and could not be opened on the Hub ({cause})."
    )


def _subsets(name: str, revision: str | None) -> list[str]:
    import datasets

    try:
        return datasets.get_dataset_config_names(name, revision=revision)
    except Exception:  # the caller reports the first failure
        return []


def _numbered(rows: Any, label: str) -> Iterator[Record]:
    number = 0
    try:
        for number, row in enumerate(rows, 1):
            yield f"{label}, row {number}", row
    except Exception as error:  # of the network, or of any format's parser
        raise InputError(
            f"{label}, row {number + 1}: the Hub's stream failed ({first_line(error)})."
        ) from error
