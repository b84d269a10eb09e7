"""A sweep's points as tables: for the terminal, and as CSV, Markdown and LaTeX."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from drafthead.errors import InputError, first_line
from drafthead.eval.report.intervals import Estimate, Interval, intervals, over_seeds
from drafthead.eval.report.runs import SEED_KEYS, Settings, label_of, without_seeds
from drafthead.eval.report.terminal import printable
from drafthead.eval.results_format import COSTS
from drafthead.files import read_versioned, write_json, write_text

FORMAT_VERSION, POINTS = 1, "sweep.json"
HEADLINE = ("tokens_per_step", "tokens_per_second", "speedup", "equal_to_plain", "prompts")
ENDS = ("_low", "_high")  # after a figure's name: the ends of its interval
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

    def estimate(self, figure: str) -> Estimate | None:
        value, low, high = (self.figures.get(figure + end) for end in ("", *ENDS))
        span = None if low is None or high is None else [low, high]
        return None if value is None else Estimate(value, span)


class Curve(NamedTuple):
    """A training run's metrics.jsonl."""

    settings: Settings
    records: list[dict[str, Any]]


def read_curves(folder: Path, settings: Settings) -> list[Curve]:
    """The run's curve; or none, if its log is gone or has no validation."""
    records = []
    with suppress(FileNotFoundError):
        for line in (folder / "metrics.jsonl").read_bytes().splitlines():
            with suppress(ValueError):  # a kill may have cut it short
                records.append(json.loads(line))
    return [Curve(settings, records)] * any("tokens_per_step" in record for record in records)


def figures_of(results: Mapping[str, Any]) -> dict[str, float | None]:
    """An evaluation's row of the table."""
    spans = intervals(results["answers"], results["batch_size"])
    figures: dict[str, float | None] = {}
    for name in (*HEADLINE, "head_parameters"):
        figures |= _with_ends(name, results.get(name), spans.get(name))
    if results["lossy"]:
        figures |= {"lossy": 1} | {name: results[name] for name in COSTS}
    return figures


def under_name(evaluation: str | None, figures: Mapping[str, Any]) -> dict[str, float | None]:
    """What a training run's row shows of one of its `evals`. With no name, all the figures."""
    if evaluation is None:
        return dict(figures)
    kept = (
        key for key in figures if key.startswith(("tokens_per_step", "speedup", "lossy", *COSTS))
    )
    return {f"{evaluation}_{key}": figures[key] for key in kept}


def _with_ends(name: str, value: Any, span: Interval | None) -> dict[str, float]:
    return {name: value} | {name + end: x for end, x in zip(ENDS, span or (), strict=False)}


def _measured(points: Sequence[Point]) -> list[str]:
    """The figures that some point has, without the ends of intervals."""
    names = (name for p in points for name, value in p.figures.items() if value is not None)
    return [name for name in dict.fromkeys(names) if not name.endswith(ENDS)]


def has_seeds(points: Sequence[Point]) -> bool:
    return any(key in SEED_KEYS for key in swept(points))


def arms_of(points: Sequence[Point]) -> list[Point]:
    """The finished points with their swept settings; as one, where only their seeds differ."""
    keys, finished = swept(points), [point for point in points if not point.error]
    groups: dict[object, list[Point]] = {}
    for point in finished:
        same = label_of(point.settings, SEED_KEYS) if has_seeds(points) else len(groups)
        groups.setdefault(same, []).append(point)
    arms = []
    for seeds in groups.values():
        figures: dict[str, float] = {"seeds": len(seeds)} if has_seeds(points) else {}
        for name in _measured(seeds):
            found = [estimate for seed in seeds if (estimate := seed.estimate(name))]
            mean = over_seeds(found)
            if isinstance(found[0].value, int):  # a count
                mean = Estimate(
                    found[0].value if len({e.value for e in found}) == 1 else mean.value
                )
            figures |= _with_ends(name, *mean)
        settings = {key: value for key, value in seeds[0].settings.items() if key in keys}
        arms.append(Point(seeds[0].number, without_seeds(settings), figures))
    return arms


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


def tabulate(points: Sequence[Point], spread: bool = False) -> Rows:
    """The settings that differ between points, then the figures, then any errors.

    An interval is in its figure's cell or, with `spread`, in two columns of its own.
    """
    keys, figures = swept(points), []
    for name in _measured(points):
        has_ends = spread and any(name + ENDS[0] in point.figures for point in points)
        figures += [name + end for end in ("", *ENDS * has_ends)]
    failed = any(point.error for point in points)
    rows = [["point", *keys, *(_title(name, keys) for name in figures)] + ["error"] * failed]
    for point in points:
        cells = [str(point.number), *(point.settings.get(key, "") for key in keys)]
        cells += [_number(point.figures.get(n)) if spread else _cell(point, n) for n in figures]
        rows.append(cells + [point.error or ""] * failed)
    return [[printable(cell) for cell in row] for row in rows]


def _number(value: float | None) -> str:
    return "" if value is None else str(value) if isinstance(value, int) else f"{value:.3f}"


def _cell(point: Point, figure: str) -> str:
    if (estimate := point.estimate(figure)) is None:
        return ""
    if figure.endswith("lossy"):
        return "yes"
    if figure == "head_parameters":
        return as_millions(estimate.value)
    if estimate.interval is None:
        return _number(estimate.value)
    digits = 1 if estimate.value >= 100 else 3
    return "{1:.{0}f} ({2:.{0}f}, {3:.{0}f})".format(digits, estimate.value, *estimate.interval)


def as_millions(count: float) -> str:
    return f"{count / 1e6:,.1f}M" if count >= 1e6 else f"{count:,.0f}"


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


def _spaced(title: str) -> str:
    """A setting's dotted key stays as it is typed."""
    return title if "." in title else title.replace("_", " ")


def as_latex(rows: Rows) -> str:
    def plain(cell: str) -> str:
        return re.sub(r"[\\~^<>|&%$#_{}]", lambda m: LATEX.get(m[0], "\\" + m[0]), cell)

    titles = map(_spaced, rows[0])
    head, *body = (" & ".join(map(plain, row)) + r" \\" for row in (titles, *rows[1:]))
    opening = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    return "\n".join([opening, r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}", ""])


def write_tables(points: Sequence[Point], folder: Path) -> None:
    """table.* has a row for each point. summary.* has their means over the seeds."""
    tables = {"table": (points, 0)}
    if has_seeds(points) and (arms := arms_of(points)):
        tables["summary"] = arms, 1  # without the column of point numbers
    for name, (shown, first) in tables.items():
        for suffix, render in (("csv", as_csv), ("md", as_markdown), ("tex", as_latex)):
            rows = [row[first:] for row in tabulate(shown, spread=suffix == "csv")]
            write_text(folder / f"{name}.{suffix}", render(rows), keep_earlier=True)
        if name == "table":  # a terminal has no room for every point's intervals
            rows = tabulate([_without_intervals(point) for point in shown])
        _print(rows, any(point.error for point in shown))
        for point in (point for point in shown if point.error):
            print(printable(f"Point {point.number} failed: {point.error}"))
        print(f"The {name} is in {folder / name}.csv, and beside it as .md and .tex")


def _without_intervals(point: Point) -> Point:
    return replace(point, figures={k: v for k, v in point.figures.items() if not k.endswith(ENDS)})


def _print(rows: Rows, has_errors: bool) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    titles, *body = (row[:-1] if has_errors else row for row in rows)  # they would crowd it
    for title in titles:
        table.add_column(Text(_spaced(title)), overflow="fold")
    for row in body:
        table.add_row(*map(Text, row))
    console = Console(highlight=False)
    if not console.is_terminal:  # a log file has no edge at which to fold a cell
        console.width = 1 << 12
    console.print(table)


def write_points(points: Sequence[Point], folder: Path) -> None:
    record = {"format_version": FORMAT_VERSION, "points": list(map(asdict, points))}
    write_json(folder / POINTS, record, keep_earlier=True)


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
