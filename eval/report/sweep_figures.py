"""The figures of a sweep: metrics against each swept setting, and training curves."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from drafthead.eval.report.figures import MOST_LINES, WIDTH, add_legend, error_bars, wrapped
from drafthead.eval.report.runs import SEED_KEYS, label_of
from drafthead.eval.report.sweep import Curve, Point, as_number

MOST_PANELS = 6
CURVES = {"loss": "training loss", "tokens_per_step": "held-out tokens per step"}


def by_setting(arms: Sequence[Point], key: str, names: Mapping[str, str]) -> Figure | None:
    """A panel for each metric, and a colour for each choice of the other settings.

    `names` has a short name for some of the key's values.
    """
    arms = [arm for arm in arms if key in arm.settings]
    measured = (name for arm in arms for name, value in arm.figures.items() if value)
    metrics = [m for m in dict.fromkeys(measured) if m.endswith(("tokens_per_step", "speedup"))]
    values = list(dict.fromkeys(arm.settings[key] for arm in arms))
    if len(values) < 2 or not (metrics := metrics[:MOST_PANELS]):
        return None
    lines: dict[str, list[Point]] = {}
    for arm in arms:
        lines.setdefault(label_of(arm.settings, [key]), []).append(arm)
    tops = {k: max(arm.figures.get(metrics[0]) or 0 for arm in line) for k, line in lines.items()}
    lines = {label: lines[label] for label in _best(tops)}

    numbers = {v: n for v in values if isinstance(n := as_number(v), int | float)}
    is_numeric = len(numbers) == len(values)
    places = numbers if is_numeric else {value: place for place, value in enumerate(values)}
    columns = 2 if len(metrics) == 4 else min(len(metrics), 3)
    rows = -(-len(metrics) // columns)
    height = 2.6 if is_numeric else 0.7 + len(values) * max(0.35, 0.12 * len(lines))
    figure = Figure((WIDTH if columns > 1 or len(lines) > 1 else 5, rows * height))
    for panel, metric in enumerate(metrics):
        axes, handles = figure.add_subplot(rows, columns, panel + 1), []
        for number, line in enumerate(lines.values()):
            found = {places[a.settings[key]]: e for a in line if (e := a.estimate(metric))}
            at = sorted(found)
            means, errors = [found[x].value for x in at], error_bars([found[x] for x in at])
            if is_numeric:
                drawn = axes.errorbar(at, means, errors, fmt=f"o-C{number}", capsize=2, ms=4)
            else:  # side by side, and not joined, since the choices have no order
                y = np.array(at) + 0.7 * ((number + 0.5) / len(lines) - 0.5)
                drawn = axes.errorbar(means, y, xerr=errors, fmt=f"oC{number}", capsize=2, ms=4)
            handles.append(drawn)
            flag = metric.removesuffix("tokens_per_step").removesuffix("speedup") + "lossy"
            lossy = {places[arm.settings[key]] for arm in line if arm.figures.get(flag)}
            for x, point in zip(at, np.asarray(drawn.lines[0].get_xydata()), strict=True):
                if x in lossy:
                    axes.annotate("lossy", point, (4, 4), textcoords="offset points", size=7)
        title = wrapped(metric.replace("held_out", "held-out").replace("_", " "), 36)
        if is_numeric:
            _number_axis(axes, numbers)
            axes.set(xlabel=wrapped(key, 36), ylabel=title)
        else:
            is_first = panel % columns == 0
            labels = [wrapped(names.get(v, v), 24) if is_first else "" for v in values]
            axes.set_yticks(range(len(values)), labels)
            axes.set(
                xlabel=title, ylabel=wrapped(key, 24) * is_first, ylim=(len(values) - 0.5, -0.5)
            )
            axes.locator_params("x", nbins=5)
        axes.grid(axis="y" if is_numeric else "x")
    add_legend(figure, handles, list(lines))
    return figure


def _number_axis(axes: Axes, numbers: Mapping[str, float]) -> None:
    """With a tick at each value, on the scale that spreads them more evenly."""
    places = np.sort(list(numbers.values()))

    def least_gap(x: np.ndarray) -> float:
        return np.diff(x).min() / (np.ptp(x) or 1)

    if places[0] > 0 and least_gap(np.log(places)) > least_gap(places):
        axes.set_xscale("log")
    crowded = sum(map(len, numbers)) > 20
    axes.set_xticks(list(numbers.values()), list(numbers), rotation=45 * crowded)
    axes.minorticks_off()


def _best(scores: Mapping[str, float]) -> list[str]:
    """As many as there are colours, in their own order."""
    chosen = sorted(scores, key=scores.__getitem__, reverse=True)[:MOST_LINES]
    return [label for label in scores if label in chosen]


def training_curves(curves: Sequence[Curve]) -> Figure | None:
    """Against steps and against time: each arm's mean over its seeds, and their range."""
    arms: dict[str, list[Curve]] = {}
    for curve in curves:
        arms.setdefault(label_of(curve.settings, SEED_KEYS), []).append(curve)
    if not arms:
        return None
    tops = {
        label: max(r.get("tokens_per_step", 0) for curve in seeds for r in curve.records)
        for label, seeds in arms.items()
    }
    labels, figure = _best(tops), Figure((WIDTH, 4.6))
    grid = figure.subplots(2, 2, sharex="col", sharey="row")
    for row, (metric, title) in zip(grid, CURVES.items(), strict=True):
        for axes, clock in zip(row, ("step", "seconds"), strict=True):
            handles = []
            for number, label in enumerate(labels):
                x, y = (_aligned(arms[label], name, metric) for name in (clock, metric))
                style = f"C{number}-" + "o" * (metric != "loss" or x.shape[1] == 1)
                handles += axes.plot(x.mean(0), y.mean(0), style, ms=3, lw=1.2)
                axes.fill_between(x.mean(0), y.min(0), y.max(0), fc=f"C{number}", alpha=0.15)
            axes.set(xlabel=clock, ylabel=title)
            axes.label_outer()
            axes.grid(axis="y")
    add_legend(figure, handles, labels)
    return figure


def _aligned(seeds: Sequence[Curve], name: str, having: str) -> np.ndarray:
    """[seeds, records]. Timed runs log unequally often, so the shorter logs are stretched."""
    logs = [[record[name] for record in seed.records if having in record] for seed in seeds]
    shares = np.linspace(0, 1, max(map(len, logs)))
    return np.array([np.interp(shares, np.linspace(0, 1, len(log)), log) for log in logs])
