"""A report's figures. Each function gives None where the runs have nothing to draw."""

import textwrap
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from drafthead.decoding.tracing.causes import CAUSES
from drafthead.eval.report.intervals import Estimate
from drafthead.eval.report.runs import TREE_KEYS, Run, best_runs, group_runs, ranking_metric

STYLE: Any = {
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "figure.constrained_layout.use": True,
    "font.size": 9,
    "grid.color": "#e4e4e4",
    "legend.frameon": False,
    "pdf.fonttype": 42,  # publishers refuse the default Type 3
    "svg.fonttype": "none",  # a browser has letters that our font lacks
    "text.parse_math": False,  # a $ in a user's text is a $
    "text.usetex": False,
}
WIDTH = 7.5  # inches
MOST_LINES, MOST_BARS, MOST_PANELS, MOST_TASKS, MOST_NODES = 10, 4, 6, 20, 64
TITLES = {"speedup": "speedup over plain decoding", "tokens_per_step": "tokens per step"}
ACCEPTED, REJECTED = "#1a7f4b", "#b5b5b5"


def _svg_text(text: str) -> str:
    """SVG cannot hold a control character."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def wrapped(text: str, width: int) -> str:
    return textwrap.fill(_svg_text(text), width)


def add_legend(figure: Figure, handles: Sequence[Any], labels: Sequence[str]) -> None:
    if len(labels) > 1:
        columns = min(max(110 // (max(map(len, labels)) + 6), 1), 3)
        shown = [wrapped(label, 110) for label in labels]
        figure.legend(handles, shown, loc="outside lower center", ncols=columns)
        figure.set_figheight(figure.get_figheight() + 0.2 * len(labels) / columns)


def error_bars(estimates: Sequence[Estimate]) -> np.ndarray | None:
    reaches = [(value - span[0], span[1] - value) if span else (0, 0) for value, span in estimates]
    return np.maximum(reaches, 0).T if estimates else None


def tree_size(runs: Sequence[Run]) -> Figure | None:
    by_nodes = any("tree.nodes" in run.settings for run in runs)
    varying = ["tree.nodes"] if by_nodes else ["tree.width"]  # a beam's size follows its width
    lines = {
        label: sorted(group, key=lambda run: run.size("nodes") or 0)
        for label, group in group_runs(runs, varying).items()
        if len({run.size("nodes") for run in group}) > 1
    }
    if not (lines := dict(list(lines.items())[:MOST_LINES])):
        return None
    drawn = [run for line in lines.values() for run in line]
    names = [name for name in TITLES if any(run.mean(name) for run in drawn)]
    figure = Figure((WIDTH, 3))
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        handles = []
        for number, line in enumerate(lines.values()):
            found = {run: estimate for run in line if (estimate := run.estimate(name))}
            x, y = [run.size("nodes") or 1 for run in found], [e.value for e in found.values()]
            errors = error_bars(list(found.values()))
            handles.append(axes.errorbar(x, y, errors, fmt=f"o-C{number}", capsize=2, ms=4))
        sizes = sorted({run.size("nodes") or 1 for run in drawn})
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, map(str, sizes))
        axes.set(xlabel="nodes in the tree", ylabel=TITLES[name])
        axes.minorticks_off()
        axes.grid(axis="y")
        if name == "speedup":
            axes.axhline(1, color="grey", linestyle=":")
    add_legend(figure, handles, list(lines))
    return figure


def width_by_depth(runs: Sequence[Run]) -> Figure | None:
    searched = [run for run in runs if run.size("width")]
    grids = [
        (label, group)
        for label, group in group_runs(searched, ["tree.width", "tree.depth"]).items()
        if all(len({run.size(name) for run in group}) > 1 for name in ("width", "depth"))
    ][:MOST_PANELS]
    if not grids:
        return None
    rows, columns = (len(grids) + 1) // 2, min(len(grids), 2)
    figure = Figure((WIDTH if columns > 1 else 5, 3 * rows))
    name = ranking_metric(drawn := [run for _, group in grids for run in group])
    values = [run.mean(name) for run in drawn]
    scale = Normalize(min(values), max(values))  # for all the panels
    for number, (label, group) in enumerate(grids, 1):
        _heat_map(axes := figure.add_subplot(rows, columns, number), group, name, scale)
        axes.set_title(wrapped(label, 45), fontsize=9)
    figure.colorbar(ScalarMappable(scale, "viridis"), ax=figure.axes, label=TITLES[name])
    return figure


def _heat_map(axes: Axes, runs: Sequence[Run], name: str, scale: Normalize) -> None:
    cells: dict[Any, float] = {(r.size("width"), r.size("depth")): r.mean(name) for r in runs}
    widths, depths = (sorted(set(sizes)) for sizes in zip(*cells, strict=True))
    values = np.array([[cells.get((w, d), np.nan) for d in depths] for w in widths])
    axes.pcolormesh(values, cmap="viridis", norm=scale)
    for (row, column), value in np.ndenumerate(values):
        if np.isfinite(value):
            colour = "black" if scale(float(value)) > 0.5 else "white"
            axes.text(column + 0.5, row + 0.5, f"{value:.2f}", ha="center", va="center", c=colour)
    axes.set_xticks(np.arange(len(depths)) + 0.5, map(str, depths))
    axes.set_yticks(np.arange(len(widths)) + 0.5, map(str, widths))
    axes.set(xlabel="depth", ylabel="width")


def acceptance_by_depth(runs: Sequence[Run]) -> Figure | None:
    if not (runs := best_runs([r for r in runs if r.results["acceptance_by_depth"]], MOST_LINES)):
        return None
    figure, handles = Figure((WIDTH, 2.8)), []
    axes = figure.subplots()
    for run in runs:
        by_depth = zip_longest(*(seed.results["acceptance_by_depth"] for seed in run.seeds))
        rates = np.ma.masked_invalid(np.array(list(by_depth), float)).mean(1)
        handles += axes.plot(np.arange(len(rates)) + 1, rates, "o-", ms=4, clip_on=False)
    axes.set(xlabel="depth", ylabel="accepted, given the depth before", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.grid(axis="y")
    add_legend(figure, handles, [run.name for run in runs])
    return figure


def acceptance_by_task(runs: Sequence[Run]) -> Figure | None:
    if not (arms := len(group_runs(runs, TREE_KEYS))):
        return None
    runs = best_runs(runs, min(max(arms, MOST_BARS), MOST_LINES))
    tasks = list(dict.fromkeys(task for run in runs for task in run.results["groups"]))[:MOST_TASKS]
    figure, handles = Figure((WIDTH, 0.8 + len(tasks) * (0.18 + 0.12 * len(runs)))), []
    axes, thickness = figure.subplots(), 0.8 / len(runs)
    for number, run in enumerate(runs):
        own = {task: estimate for task in tasks if (estimate := run.task_estimate(task))}
        values, errors = [each.value for each in own.values()], error_bars(list(own.values()))
        places = [tasks.index(task) - 0.4 + (number + 0.5) * thickness for task in own]
        handles.append(axes.barh(places, values, thickness, xerr=errors, error_kw={"lw": 1}))
    axes.set_yticks(range(len(tasks)), [_svg_text(task[:40]) for task in tasks])
    axes.axvline(1, color="grey", linestyle=":")
    axes.set(xlabel=TITLES["tokens_per_step"], xlim=(0, None))
    axes.invert_yaxis()
    axes.grid(axis="x")
    add_legend(figure, handles, [run.name for run in runs])
    return figure


def step_ends(runs: Sequence[Run]) -> Figure | None:
    if not (runs := best_runs([run for run in runs if run.step_ends()], MOST_LINES)):
        return None
    figure, handles, labels = Figure((WIDTH, 0.8 + 0.36 * len(runs))), [], []
    axes, left = figure.subplots(), np.zeros(len(runs))
    for number, (name, (title, setting)) in enumerate(CAUSES.items()):
        if (shares := np.array([100 * run.step_ends().get(name, 0) for run in runs])).any():
            colour = f"C{number}" if setting else REJECTED
            handles.append(axes.barh(range(len(runs)), shares, 0.7, left, color=colour))
            labels.append(title)
            left = left + shares
    axes.set_yticks(range(len(runs)), [wrapped(run.name, 45) for run in runs])
    axes.set(xlabel="share of the steps, in percent", xlim=(0, 100))
    axes.invert_yaxis()
    add_legend(figure, handles, labels)
    return figure


def _milliseconds(results: Mapping[str, Any], plain: bool) -> list[float]:
    """Of prefill, drafting and verifying, for each new token."""
    answers, prefix = results["answers"], "plain_" * plain
    tokens = sum(a["plain_steps"] + 1 for a in answers) if plain else results["new_tokens"]
    prefill, decode = (
        1000 * sum(answer[f"{prefix}{phase}_seconds"] for answer in answers) / tokens
        for phase in ("prefill", "decode")
    )
    share = 0 if plain else results["drafting_share"]
    return [prefill, decode * share, decode * (1 - share)]


def _mean_milliseconds(run: Run, plain: bool) -> tuple[float, ...]:
    return tuple(np.mean([_milliseconds(seed.results, plain) for seed in run.seeds], axis=0))


def time_by_phase(runs: Sequence[Run]) -> Figure | None:
    if not (runs := best_runs([r for r in runs if "drafting_share" in r.results], MOST_LINES)):
        return None
    baselines: dict[tuple[float, ...], list[Run]] = {}  # each with the runs that share it
    for run in runs:
        baselines.setdefault(_mean_milliseconds(run, plain=True), []).append(run)
    bars: list[tuple[str, Sequence[float]]] = []
    for plain, sharing in baselines.items():
        bars.append(("plain decoding", plain))
        bars += [(r.label() or "speculative", _mean_milliseconds(r, False)) for r in sharing]
    figure = Figure((WIDTH, 0.8 + 0.36 * len(bars)))
    axes, times = figure.subplots(), np.array([times for _, times in bars])
    parts = zip(times.T, (times.cumsum(1) - times).T, (REJECTED, "C1", "C0"), strict=True)
    handles = [axes.barh(range(len(bars)), w, 0.7, left, color=c) for w, left, c in parts]
    axes.bar_label(handles[-1], [f"{total:.3g}" for total in times.sum(1)], padding=3)
    axes.set_yticks(range(len(bars)), [wrapped(label, 45) for label, _ in bars])
    axes.set(xlabel="milliseconds for each new token", xlim=(0, 1.1 * times.sum(1).max()))
    axes.invert_yaxis()
    phases = ["prefill", "drafting", "verifying and accepting"]
    add_legend(figure, handles, phases)
    return figure


def drawn_tree(tree: Mapping[str, Any]) -> Figure:
    """The root is at the left. Of a large tree, only the likeliest nodes and the path."""
    parents, accepted = tree["parents"], tree["accepted"]
    nodes = sorted({*range(min(len(parents), MOST_NODES)), *accepted})
    places: dict[int, tuple[int, int]] = {}

    def place(node: int, depth: int, row: int) -> int:
        """Lay out a node and all below it, and return the next free row."""
        places[node], free = (depth, -row), row
        children = [child for child in nodes if child and parents[child] == node]
        for child in sorted(children, key=lambda child: child not in accepted):
            free = place(child, depth + 1, free)
        return max(free, row + 1)

    rows, columns = place(0, 0, 0), 1 + max(depth for depth, _ in places.values())
    figure = Figure((max(columns * 0.95, 3), 0.3 + 0.25 * rows))
    figure.set_layout_engine("none")
    axes = figure.add_axes((0, 0, 1, 1), xlim=(-0.6, columns - 0.4), ylim=(0.2 - rows, 0.8))
    axes.set_axis_off()
    for node, (x, y) in places.items():
        kept = node in accepted
        colour = ACCEPTED if kept else REJECTED
        if node:
            left, top = places[parents[node]]
            elbow = [left, x - 0.5, x - 0.5, x], [top, top, y, y]
            axes.plot(*elbow, color=colour, lw=1 + kept, zorder=1 + kept)
        text = _svg_text(tree["tokens"][node]).replace(" ", "\N{MIDDLE DOT}") or "\N{EMPTY SET}"
        text = text if len(text) <= 12 else text[:11] + "\N{HORIZONTAL ELLIPSIS}"
        box = {"boxstyle": "round,pad=0.25", "fc": colour if kept else "white", "ec": colour}
        ink = "white" if kept else "black"
        axes.text(x, y, text, ha="center", va="center", size=8, color=ink, bbox=box)
    return figure
