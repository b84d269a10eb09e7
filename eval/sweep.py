"""A sweep's points as one table: for the terminal, and as CSV, Markdown and LaTeX."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from drafthead.files import write_text

Rows = list[list[str]]  # the first holds the titles
LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}


@dataclass(frozen=True)
class Point:
    number: int  # the name of its folder
    settings: Mapping[str, str]  # as the command line gave them
    figures: Mapping[str, float | None] = field(default_factory=dict)
    error: str | None = None


def tabulate(points: Sequence[Point]) -> Rows:
    """The settings that differ between points, then the figures, then any errors."""
    keys = dict.fromkeys(key for point in points for key in point.settings)
    swept = [key for key in keys if len({point.settings.get(key) for point in points}) > 1]
    figures = list(dict.fromkeys(name for point in points for name in point.figures))
    failed = any(point.error for point in points)
    rows = [["point", *swept, *figures] + ["error"] * failed]
    for point in points:
        cells = [str(point.number), *(point.settings.get(key, "") for key in swept)]
        cells += [_number(point.figures.get(name)) for name in figures]
        rows.append(cells + [point.error or ""] * failed)
    return rows


def _number(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"


def as_csv(rows: Rows) -> str:
    def inert(cell: str) -> str:  # a spreadsheet would take such a cell for a formula
        is_formula = cell.lstrip().startswith(tuple("=+-@")) and not re.fullmatch(r"-[\d.]+", cell)
        return "'" * is_formula + cell

    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(map(inert, row) for row in rows)
    return "\ufeff" + out.getvalue()  # without the mark, Excel does not read it as UTF-8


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


def report(points: Sequence[Point], folder: Path) -> None:
    rows = tabulate(points)
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in rows[0]:
        table.add_column(Text(title.replace("_", " ")), overflow="fold")
    for row in rows[1:]:
        table.add_row(*map(Text, row))
    Console(highlight=False).print(table)
    for suffix, render in (("csv", as_csv), ("md", as_markdown), ("tex", as_latex)):
        write_text(folder / f"table.{suffix}", render(rows), keep_earlier=True)
    print(f"The table is in {folder / 'table.csv'}, and beside it as .md and .tex")
