"""A sweep's points as one table: for the terminal, and as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from drafthead.errors import InputError, first_line
from drafthead.eval.report.terminal import printable
from drafthead.files import read_versioned, write_json, write_text

FORMAT_VERSION, POINTS = 1, "sweep.json"
Rows = list[list[str]]  # the first holds the titles
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


@dataclass(frozen=True)
class Point:
    number: int
    settings: Mapping[str, str]  # as the command line gave them
    figures: Mapping[str, float | None] = field(default_factory=dict)
    error: str | None = None
    subdir: str | None = None  # the user's hydra.sweep.subdir

    def folder(self, root: Path) -> Path:
        return root / (self.subdir or str(self.number))


def swept(points: Sequence[Point]) -> list[str]:
    """The settings that differ between points."""
    keys = dict.fromkeys(key for point in points for key in point.settings)
    return [key for key in keys if len({point.settings.get(key) for point in points}) > 1]


def _title(figure: str, keys: Sequence[str]) -> str:
    """`loss` is both a setting and a figure."""
    return f"measured_{figure}" if figure in keys else figure


def records(points: Sequence[Point]) -> list[dict[str, Any]]:
    """The table with its numbers as numbers, for a logger."""
    keys = swept(points)
    return [
        {"point": point.number, **{key: as_number(point.settings.get(key)) for key in keys}}
        | {_title(name, keys): v for name, v in point.figures.items() if v is not None}
        | ({"error": point.error} if point.error else {})
        for point in points
    ]


def as_number(setting: str | None) -> float | str | None:
    if setting and re.fullmatch(r"-?\d+(\.\d+)?(e-?\d+)?", setting):
        return int(setting) if setting.isdecimal() else float(setting)
    return setting


def tabulate(points: Sequence[Point]) -> Rows:
    """The settings that differ between points, then the figures, then any errors."""
    keys = swept(points)
    measured = (name for p in points for name, value in p.figures.items() if value is not None)
    figures = list(dict.fromkeys(measured))
    failed = any(point.error for point in points)
    rows = [["point", *keys, *(_title(name, keys) for name in figures)] + ["error"] * failed]
    for point in points:
        cells = [str(point.number), *(point.settings.get(key, "") for key in keys)]
        cells += [_number(point.figures.get(name)) for name in figures]
        rows.append(cells + [point.error or ""] * failed)
    return [[printable(cell) for cell in row] for row in rows]


def _number(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"


def as_csv(rows: Rows) -> str:
    def as_text(cell: str) -> str:  # a spreadsheet would take such a cell for a formula
        is_formula = cell.lstrip().startswith(tuple("=+-@")) and not re.fullmatch(r"-[\d.]+", cell)
        return "'" * is_formula + cell

    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(map(as_text, row) for row in rows)
    return "\ufeff" + out.getvalue()  # without a BOM, Excel does not read it as UTF-8


def as_markdown(rows: Rows) -> str:
    def plain(cell: str) -> str:
        return re.sub(r"([\\`*_|<>\[\]&~$])", r"\\\1", " ".join(cell.split()))

    lines = ["| " + " | ".join(map(plain, row)) + " |\n" for row in rows]
    return "".join([lines[0], "|---" * len(rows[0]) + "|\n", *lines[1:]])


def as_latex(rows: Rows) -> str:
    def plain(cell: str) -> str:
        return re.sub(r"[\\~^<>|&%$#_{}]", lambda m: LATEX.get(m[0], "\\" + m[0]), cell)

    head, *body = (" & ".join(map(plain, row)) + r" \\" for row in rows)
    opening = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    return "\n".join([opening, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def write_tables(points: Sequence[Point], folder: Path) -> None:
    rows = tabulate(points)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    failed = [point for point in points if point.error]
    titles, *body = (row[:-1] if failed else row for row in rows)  # errors would crowd it
    for title in titles:
        table.add_column(Text(title.replace("_", " ")), overflow="fold")
    for row in body:
        table.add_row(*map(Text, row))
    console = Console(highlight=False)
    if not console.is_terminal:  # a log file has no edge at which to fold a cell
        console.width = 1 << 12
    console.print(table)
    for point in failed:
        print(printable(f"Point {point.number} failed: {point.error}"))
    for suffix, render in (("csv", as_csv), ("md", as_markdown), ("tex", as_latex)):
        write_text(folder / f"table.{suffix}", render(rows), keep_earlier=True)
    record = {"format_version": FORMAT_VERSION, "points": list(map(asdict, points))}
    write_json(folder / POINTS, record, keep_earlier=True)
    print(f"The table is in {folder / 'table.csv'}, and beside it as .md and .tex")


def read_points(folder: Path) -> list[Point]:
    """Those of the latest sweep in this folder, if there was one."""
    if not (path := folder / POINTS).is_file():
        return []
    record = read_versioned(path, FORMAT_VERSION)
    try:
        return [
            Point(
                int(p["number"]),
                dict(p["settings"]),
                dict(p["figures"]),
                p["error"],
                p.get("subdir"),
            )
            for p in record["points"]
        ]
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}).") from error
