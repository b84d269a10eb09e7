"""What a server that verifies chains will see: tokens per step by length, and the best length."""

from dataclasses import replace
from typing import Any

from drafthead.decoding.planning.planner import useful_depth
from drafthead.decoding.planning.step_cost import H200, StepCost
from drafthead.decoding.trees import Beam
from drafthead.drafters.base import Drafter
from drafthead.eval.metrics import tokens_per_step
from drafthead.eval.replay.replayer import Replayer
from drafthead.kernels.modes import ONE_OFF_TREE
from drafthead.models.base import BaseModel
from drafthead.models.cache import MAX_DEPTH
from drafthead.models.workload import Workload

KEYS = ("chain_tokens_per_step", "best_chain_length")
CONTEXT = 512  # tokens of text in the step whose time is estimated


@ONE_OFF_TREE.on()
def chain_metrics(replayer: Replayer, head: Drafter) -> dict[str, Any]:
    """A short chain is the start of a long one, so one chain from every token gives all lengths."""
    longest = min(head.max_depth or useful_depth(head), MAX_DEPTH)
    answers = replayer.accepted(head, Beam(width=1, depth=longest))
    by_length = [
        tokens_per_step([run for accepted in answers for run in _runs(accepted, length)])
        for length in range(1, longest + 1)
    ]
    return dict(zip(KEYS, (by_length, best_length(replayer.model, head, by_length)), strict=True))


def _runs(accepted: list[int], length: int) -> list[int]:
    runs, root = [], 0
    while root < len(accepted):
        runs.append(min(accepted[root] + 1, length + 1, len(accepted) - root))
        root += runs[-1]
    return runs


def best_length(model: BaseModel, head: Drafter, by_length: list[float]) -> int:
    """By the cost of one sequence's step on a GPU in half precision, whatever device this is."""
    base = replace(Workload.of(model), is_fused=True)
    cost = StepCost(replace(H200, host=0), 2, base, head.workloads())
    return max(
        range(1, len(by_length) + 1),
        key=lambda length: by_length[length - 1] / cost.seconds(1, CONTEXT, length + 1, 1, length),
    )
