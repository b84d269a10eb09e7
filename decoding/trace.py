"""Recording the tree of every step. It waits for the device, so a traced step is never captured."""

from collections import defaultdict
from typing import NamedTuple

from torch import Tensor

from drafthead.decoding.batch import Batch
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import SamplingMode
from drafthead.kernels.structs import Tree


class Verified(NamedTuple):
    """One sequence's tree without its padding nodes, and its accepted path."""

    tokens: list[int]
    parents: list[int]
    path: list[int]  # from the root on
    draft_probs: list[float] | None


class Tracer:
    def __init__(self, runner: Runner, batch: Batch, mode: SamplingMode) -> None:
        self.runner, self.batch, self.mode = runner, batch, mode
        self._trees: dict[int, list[Verified]] = defaultdict(list)

    def step(self) -> None:
        self.runner.step(self.batch, self.mode, self._record)

    def take(self, batch_slot: int) -> list[Verified]:
        """A finished sequence's trees, which makes room for the next one's."""
        return self._trees.pop(batch_slot, [])

    def _record(self, tree: Tree, paths: Tensor, depths: Tensor) -> None:
        fields = (self.batch.text.done, tree.tokens, tree.parents, tree.valid, paths, depths)
        sequences = zip(*(field.tolist() for field in fields), strict=True)
        probs = None if tree.draft_probs is None else tree.draft_probs.tolist()
        for batch_slot, (done, tokens, parents, valid, path, depth) in enumerate(sequences):
            if done:
                continue
            used = [node for node, is_used in enumerate(valid) if is_used]
            renumbered = {node: index for index, node in enumerate(used)}
            self._trees[batch_slot].append(
                Verified(
                    [tokens[node] for node in used],
                    [renumbered[parents[node]] for node in used],
                    [renumbered[node] for node in path[: depth + 1]],
                    probs and [probs[batch_slot][node] for node in used],
                )
            )
