"""The runs of a report, and how they are grouped, ranked and paired."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

TREE_KEYS = ("tree", "tree.nodes", "tree.width", "tree.depth")


@dataclass(frozen=True, eq=False)
class Run:
    results: Mapping[str, Any]
    settings: Mapping[str, str] = field(default_factory=dict)  # those that differ between the runs

    def label(self, without: Collection[str] = ()) -> str:
        return " ".join(f"{k}={v}" for k, v in self.settings.items() if k not in without)

    @property
    def name(self) -> str:
        return self.label() or "this run"

    def size(self, name: str) -> int | None:
        """Its tree's `nodes`, `width` or `depth`. Plain decoding has a tree of one node."""
        return (self.results["tree"] or {"nodes": 1}).get(name)


def group_runs(runs: Sequence[Run], varying: Collection[str]) -> dict[str, list[Run]]:
    """Groups of runs that differ only in the `varying` settings, labelled by the rest."""
    found: dict[str, list[Run]] = {}
    for run in runs:
        found.setdefault(run.label(varying), []).append(run)
    return found


def ranking_metric(runs: Sequence[Run]) -> str:
    return "speedup" if all(run.results["speedup"] for run in runs) else "tokens_per_step"


def ranked(runs: Sequence[Run]) -> list[Run]:
    metric = ranking_metric(runs)
    return sorted(runs, key=lambda run: -run.results[metric])


def best_runs(runs: Sequence[Run], most: int) -> list[Run]:
    """For a figure with little room: the best tree of each group, then the next best, ..."""
    ranks: dict[Run, int] = {}
    for group in group_runs(runs, TREE_KEYS).values():
        ranks |= {run: rank for rank, run in enumerate(ranked(group))}
    chosen = sorted(ranked(runs), key=ranks.__getitem__)[:most]
    return [run for run in runs if run in chosen]


def paired_runs(runs: Sequence[Run]) -> list[tuple[Run, Run]]:
    """Pair each run with the first that differs only in `head`, or else that has the same tree."""
    if any("head" in run.settings for run in runs):
        groups = group_runs(runs, ["head"])
    else:
        groups = {}
        for run in runs:
            same = [v for key, v in run.settings.items() if key in (*TREE_KEYS, "evaluation")]
            groups.setdefault(" ".join(same), []).append(run)
    return [(run, group[0]) for group in groups.values() for run in group[1:]]
