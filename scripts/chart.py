"""Draw docs/speed.svg: `python scripts/chart.py OUT.svg LABEL=results.json ...`.

Each bar is a run's tokens per second, under one for the last run's plain decoding.
"""

import json
import sys
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure


def main(target: str, *runs: str) -> None:
    named = (run.rsplit("=", 1) for run in runs)
    results = {label: json.loads(Path(path).read_bytes()) for label, path in named}
    last = [*results.values()][-1]
    rates = [last["plain_tokens_per_second"], *(r["tokens_per_second"] for r in results.values())]
    speedups = ["", *(f"  ({r['speedup']:.2f}x)" for r in results.values())]
    figure = Figure(figsize=(7, 0.9 + 0.33 * len(rates)), layout="constrained")
    axes = figure.subplots()
    colours = ["#9aa3ad", *["#2f6fb3"] * len(results)]
    bars = axes.barh(["plain decoding", *results], rates, color=colours)
    axes.bar_label(bars, [f"{r:,.0f}{s}" for r, s in zip(rates, speedups, strict=True)], padding=4)
    setting = f"{last['model'].split('/')[-1]}, {last['dtype']}, {last['hardware']}"
    axes.set(xlim=(0, 1.4 * max(rates)), xlabel=f"tokens/s; {setting}")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "drafthead"}):
        figure.savefig(target, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
