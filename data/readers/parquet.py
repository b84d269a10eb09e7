"""Stream the rows of a Parquet file."""

import io
from collections.abc import Iterator, Sequence
from typing import Any

from drafthead.data.readers.limits import MAX_RECORD, TOO_LONG, within_limits
from drafthead.data.readers.records import Record, check_names
from drafthead.errors import InputError, first_line

BATCH = 16  # few rows, since each may repeat one huge value that the file holds only once
CHARACTER_BYTES = 4  # at most, in UTF-8


def parquet_records(
    stream: io.BufferedIOBase, label: str, columns: Sequence[str]
) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(
            stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        yield from _rows(file, label, columns)
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        cause = first_line(error).split(". ")[0]
        raise InputError(f"{label} is not a whole Parquet file ({cause}).") from error


def arrow_record(row: dict[str, Any]) -> Any:
    """A row without the nulls that pad tool schemas and arguments.

    An Arrow struct has the keys of every row in its column, and a template would print them all.
    The row and its messages keep their nulls: `content: null` is not a missing `content`.
    """
    checked = within_limits(row)
    return checked if isinstance(checked, InputError) else _without_nulls(row, depth=0)


def _without_nulls(value: Any, depth: int) -> Any:
    if isinstance(value, dict):
        items = ((k, v) for k, v in value.items() if v is not None or depth < 2)
        return {key: _without_nulls(item, depth + 1) for key, item in items}
    if isinstance(value, list) and value and not isinstance(value[0], int):  # not token ids
        return [_without_nulls(item, depth) for item in value]
    return value


def _rows(file: Any, label: str, columns: Sequence[str]) -> Iterator[Record]:
    try:
        check_names(file.schema_arrow.names, columns)
    except InputError as error:
        raise InputError(f"{label}: {error}.") from None
    number = 0
    for index in range(file.num_row_groups):
        group = file.metadata.row_group(index)
        if group.total_byte_size > max(group.num_rows, 1) * MAX_RECORD * CHARACTER_BYTES:
            raise InputError(f"{label}, row {number + 1} or soon after: {TOO_LONG}.")
        for batch in file.iter_batches(BATCH, [index], use_threads=False):
            for row in batch.to_pylist():
                number += 1
                yield f"{label}, row {number}", arrow_record(row)
    if number != (listed := file.metadata.num_rows):
        raise InputError(f"{label} is damaged: it lists {listed:,} rows and holds {number:,}.")
