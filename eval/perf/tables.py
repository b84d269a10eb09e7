"""A benchmark's rows, for the terminal and for JSON."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from drafthead.eval.perf.timer import Row, Spread


def _cell(value: object) -> str:
    if isinstance(value, Spread):
        return "{} ({} to {})".format(*map(_cell, value))
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


def print_rows(title: str, rows: Sequence[Row]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, title=Text(title), title_justify="left")
    for name in rows[0]:
        table.add_column(name, overflow="fold")
    for row in rows:
        table.add_row(*(Text(_cell(value)) for value in row.values()))
    Console(highlight=False).print(table)


def as_json(rows: Sequence[Row]) -> list[dict[str, Any]]:
    return [
        {name: x._asdict() if isinstance(x, Spread) else x for name, x in row.items()}
        for row in rows
    ]
