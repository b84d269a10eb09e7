"""The runs of a report, and which of them belong together."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

TREE_KEYS = ("tree", "tree.nodes", "tree.width", "tree.depth")


@dataclass(frozen=True, eq=False)
class Run:
    results: Mapping[str, Any]
    settings: Mapping[str, str] = field(default_factory=dict)  # that set it apart from the others

    def label(self, without: Collection[str] = ()) -> str:
        return " ".join(f"{k}={v}" for k, v in self.settings.items() if k not in without)

    @property
    def name(self) -> str:
        return self.label() or "this run"

    def size(self, name: str) -> int | None:
        """Of its tree. Plain decoding's has one node."""
        return (self.results["tree"] or {"nodes": 1}).get(name)


def families(runs: Sequence[Run], varying: Collection[str]) -> dict[str, list[Run]]:
    """The runs that differ only in these settings, under the label of the others."""
    found: dict[str, list[Run]] = {}
    for run in runs:
        found.setdefault(run.label(varying), []).append(run)
    return found


def merit(runs: Sequence[Run]) -> str:
    """The figure to judge them by."""
    return "speedup" if all(run.results["speedup"] for run in runs) else "tokens_per_step"


def ranked(runs: Sequence[Run]) -> list[Run]:
    figure = merit(runs)
    return sorted(runs, key=lambda run: -run.results[figure])


def leaders(runs: Sequence[Run], most: int) -> list[Run]:
    """For a figure with little room: the best tree of each family, then the next best, ..."""
    places: dict[Run, int] = {}
    for family in families(runs, TREE_KEYS).values():
        places |= {run: place for place, run in enumerate(ranked(family))}
    chosen = sorted(runs, key=places.__getitem__)[:most]
    return [run for run in runs if run in chosen]


def rivals(runs: Sequence[Run]) -> list[tuple[Run, Run]]:
    """Each run with the first that differs only in its head; with one head, not in its tree."""
    if any("head" in run.settings for run in runs):
        groups = families(runs, ["head"])
    else:
        groups = {}
        for run in runs:
            same = [v for key, v in run.settings.items() if key in (*TREE_KEYS, "evaluation")]
            groups.setdefault(" ".join(same), []).append(run)
    return [(run, group[0]) for group in groups.values() for run in group[1:]]
