"""Why a step ended: what kept the base model's next token out of the tree."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple


class Cause(NamedTuple):
    title: str
    setting: str | None  # the one to raise


CAUSES = {
    "vocabulary": Cause("outside the draft vocabulary", "drafter.draft_vocab_size"),
    "rank": Cause("ranked too low", "tree.width"),
    "budget": Cause(
        "cut by the node budget or an early stop",
        "tree.nodes, tree.width or a lower tree.min_confidence",
    ),
    "depth": Cause("out of depth", "tree.depth"),
    "rejected": Cause("no sample accepted", "tree.nodes"),
    "end": Cause("the answer ended", None),
}


def cause_of(
    width: int, depth: int, accepted: int, is_known: bool, rank: int | None, sampled: bool
) -> str:
    """Of a step that `accepted` so many nodes, and then took a token of this `rank` in the draft.

    `is_known` says that the draft vocabulary has that token, and `sampled` that drafts are samples.
    """
    if not is_known:
        return "vocabulary"
    if accepted >= depth:
        return "depth"
    if sampled:
        return "rejected"
    return "budget" if rank and rank <= width else "rank"


def count_causes(causes: Iterable[str | None]) -> dict[str, int]:
    """Those that occur, in the order of `CAUSES`."""
    counts = Counter(causes)
    return {name: counts[name] for name in CAUSES if counts[name]}
