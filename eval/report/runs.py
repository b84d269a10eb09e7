"""The runs of a report, and how they are grouped, ranked and paired."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

from drafthead.errors import InputError
from drafthead.eval.report.intervals import (
    Comparison,
    Estimate,
    compare,
    intervals,
    over_seeds,
    tokens_per_step_interval,
)

TREE_KEYS = ("tree", "tree.nodes", "tree.width", "tree.depth", "tree.min_confidence")
SEED_KEYS = ("seed", "data.seed")
LONG = 24  # characters of a setting's value, beyond which a figure shortens it

Settings = Mapping[str, str]


def label_of(settings: Settings, without: Collection[str] = ()) -> str:
    return " ".join(f"{k}={v}" for k, v in settings.items() if k not in without)


def without_seeds(settings: Settings) -> dict[str, str]:
    return {key: value for key, value in settings.items() if key not in SEED_KEYS}


def short_names(values: Collection[str]) -> dict[str, str]:
    """For long paths or class names: each without the parts that all have at either end."""
    if len(values := set(values)) < 2 or max(map(len, values)) <= LONG:
        return {}
    mark = "/" if any("/" in value for value in values) else "."
    parts = {value: value.split(mark) for value in values}
    for end, rest in ((0, slice(1, None)), (-1, slice(-1))):
        while min(map(len, parts.values())) > 1 and len({p[end] for p in parts.values()}) == 1:
            parts = {value: each[rest] for value, each in parts.items()}
    return {value: mark.join(each) for value, each in parts.items()}


@dataclass(frozen=True, eq=False)
class Run:
    """One evaluation, or those of several seeds; `results` is then the first one's."""

    results: Mapping[str, Any]
    settings: Settings = field(default_factory=dict)  # those that differ between the runs
    merged: Sequence["Run"] = ()

    @property
    def seeds(self) -> Sequence["Run"]:
        return self.merged or [self]

    def mean(self, metric: str) -> Any:
        """Over the seeds that have it; None if none does."""
        values = [v for seed in self.seeds if (v := seed.results.get(metric)) is not None]
        return fmean(values) if values else None

    def total(self, count: str) -> int:
        return sum(seed.results.get(count) or 0 for seed in self.seeds)

    def estimate(self, metric: str) -> Estimate | None:
        """Of `tokens_per_step` or `speedup`."""
        found = [
            Estimate(results[metric], intervals(results["answers"], results["batch_size"])[metric])
            for results in (seed.results for seed in self.seeds)
            if results[metric]
        ]
        return over_seeds(found) if found else None

    def task_estimate(self, task: str) -> Estimate | None:
        found = []
        for results in (seed.results for seed in self.seeds if task in seed.results["groups"]):
            span = tokens_per_step_interval([a for a in results["answers"] if a["group"] == task])
            found.append(Estimate(results["groups"][task]["tokens_per_step"], span))
        return over_seeds(found) if found else None

    def label(self, without: Collection[str] = ()) -> str:
        """Legends and tables take it, so it marks a lossy run."""
        mark = " (lossy)" if self.results.get("lossy") else ""
        return (label_of(self.settings, without) + mark).strip()

    @property
    def name(self) -> str:
        return self.label() if self.settings else f"this run {self.label()}".strip()

    def step_ends(self) -> dict[str, float]:
        """Each cause's share of the steps of all its seeds."""
        counts = sum(
            (Counter(seed.results.get("step_ends")) for seed in self.seeds), Counter[str]()
        )
        return {cause: count / counts.total() for cause, count in counts.items()}

    def size(self, name: str) -> int | None:
        """Its tree's `nodes`, `width` or `depth`. Plain decoding has a tree of one node."""
        return (self.results["tree"] or {"nodes": 1}).get(name)


def group_runs(runs: Sequence[Run], varying: Collection[str]) -> dict[str, list[Run]]:
    """Groups of runs that differ only in the `varying` settings, labelled by the rest."""
    found: dict[str, list[Run]] = {}
    for run in runs:
        found.setdefault(run.label(varying), []).append(run)
    return found


def merge_seeds(runs: Sequence[Run]) -> list[Run]:
    """One run for all those that differ only in their seeds."""
    if all(run.settings.keys().isdisjoint(SEED_KEYS) for run in runs):
        return list(runs)
    return [
        replace(seeds[0], settings=without_seeds(seeds[0].settings), merged=seeds)
        for seeds in group_runs(runs, SEED_KEYS).values()
    ]


def ranking_metric(runs: Sequence[Run]) -> str:
    return "speedup" if all(run.mean("speedup") for run in runs) else "tokens_per_step"


def ranked(runs: Sequence[Run]) -> list[Run]:
    metric = ranking_metric(runs)
    return sorted(runs, key=lambda run: -run.mean(metric))


def best_runs(runs: Sequence[Run], most: int) -> list[Run]:
    """For a figure with little room: the best tree of each group, then the next best, ..."""
    ranks: dict[Run, int] = {}
    for group in group_runs(runs, TREE_KEYS).values():
        ranks |= {run: rank for rank, run in enumerate(ranked(group))}
    chosen = sorted(ranked(runs), key=ranks.__getitem__)[:most]
    return [run for run in runs if run in chosen]


def paired_runs(runs: Sequence[Run], baseline: Sequence[str] = ()) -> list[tuple[Run, Run]]:
    """Pair each run with the one that has the `baseline` settings, and otherwise its own.

    With none, that is the first that differs only in `head`, or else that has the same tree.
    """
    if baseline:
        wanted = dict(_setting(runs, word) for word in baseline)
        if not (chosen := [run for run in runs if wanted.items() <= run.settings.items()]):
            raise InputError(f"No run has the baseline's settings, {label_of(wanted)}.")
        return [
            (run, other)
            for run in runs
            for other in chosen
            if run not in chosen
            and all(k in wanted or run.settings.get(k, v) == v for k, v in other.settings.items())
        ]
    if any("head" in run.settings for run in runs):
        groups = group_runs(runs, ["head"])
    else:
        groups = {}
        for run in runs:
            same = [v for key, v in run.settings.items() if key in (*TREE_KEYS, "evaluation")]
            groups.setdefault(" ".join(same), []).append(run)
    return [(run, group[0]) for group in groups.values() for run in group[1:]]


def _setting(runs: Sequence[Run], word: str) -> tuple[str, str]:
    """The swept setting that `word` names, as KEY=VALUE or by its value alone."""
    known = dict.fromkeys(item for run in runs for item in run.settings.items())
    key, _, value = word.partition("=")
    found = [(k, v) for k, v in known if _same(v, word) or (k == key and _same(v, value))]
    if len(found) != 1:
        listed = ", ".join(f"{k}={v}" for k, v in found or known) or "none"
        raise InputError(
            f"baseline={word} must name one setting that the evaluations differ in: {listed}."
        )
    return found[0]


def _same(recorded: str, typed: str) -> bool:
    """A sweep records 1e-3 as 0.001, true as True, and null as None."""
    try:
        return float(recorded) == float(typed)
    except ValueError:
        return recorded in (typed, {"true": "True", "false": "False", "null": "None"}.get(typed))


def compare_runs(ours: Run, theirs: Run) -> Comparison | None:
    """Seed against the same seed. With none in common: against a lone run, or else in order."""

    def seeds_of(run: Run) -> list[str | None]:
        return [run.settings.get(key) for key in SEED_KEYS]

    pairs = [(a, b) for a in ours.seeds for b in theirs.seeds if seeds_of(a) == seeds_of(b)]
    if not pairs and 1 in (len(ours.seeds), len(theirs.seeds)):
        pairs = [(a, b) for a in ours.seeds for b in theirs.seeds]
    pairs = pairs or list(zip(ours.seeds, theirs.seeds, strict=False))
    found = [c for a, b in pairs if (c := compare(a.results["answers"], b.results["answers"]))]
    if not found:
        return None
    gain = over_seeds([Estimate(each.difference, each.interval) for each in found])
    wins, losses, prompts = map(
        sum, zip(*((c.wins, c.losses, c.prompts) for c in found), strict=True)
    )
    return Comparison(gain.value, gain.interval, wins, losses, prompts)
