"""Recording the tree of every step. It waits for the device, so a traced step is never captured."""

from collections import defaultdict
from typing import NamedTuple

from torch import Tensor

from drafthead.decoding.batch import Batch
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import SamplingMode
from drafthead.decoding.tracing.causes import cause_of
from drafthead.decoding.tracing.draft_ranks import draft_ranks, draft_vocabulary
from drafthead.decoding.trees import MAX_WIDTH
from drafthead.decoding.verification.scored_tree import ScoredTree
from drafthead.drafters.search import Roots


class Verified(NamedTuple):
    """One sequence's tree without its padding nodes, and its accepted path. See `Step`."""

    tokens: list[int]
    parents: list[int]
    path: list[int]  # from the root on
    draft_probs: list[float] | None
    base_probs: list[float]
    base_token: int
    rank: int | None
    cause: str | None


class Tracer:
    def __init__(self, runner: Runner, batch: Batch, mode: SamplingMode) -> None:
        self.runner, self.batch, self.mode = runner, batch, mode
        self._trees: dict[int, list[Verified]] = defaultdict(list)
        self._vocabulary = draft_vocabulary(runner.head) if runner.head else ()

    def step(self) -> None:
        self.runner.step(self.batch, self.mode, self._record)

    def take(self, batch_slot: int) -> list[Verified]:
        """A finished sequence's trees, which makes room for the next one's."""
        return self._trees.pop(batch_slot, [])

    def _record(
        self, roots: Roots, scored: ScoredTree, paths: Tensor, chosen: Tensor, depths: Tensor
    ) -> None:
        tree, runner, ranks = scored.tree, self.runner, self._ranks(roots, chosen, depths)
        sampled = scored.samples is not None
        fields = (self.batch.text.done, tree.tokens, tree.parents, tree.valid, paths, depths)
        sequences = zip(*(field.tolist() for field in fields), strict=True)
        draft_probs = None if tree.draft_probs is None else tree.draft_probs.tolist()
        base_probs, base_tokens = scored.base_probs.tolist(), chosen.tolist()
        for slot, (done, tokens, parents, valid, path, depth) in enumerate(sequences):
            if done:
                continue
            used = [node for node, is_used in enumerate(valid) if is_used]
            renumbered = {node: index for index, node in enumerate(used)}
            token, rank, cause = base_tokens[slot][depth], None, None
            if runner.head:
                rank = (ranks[slot][depth] or None) if depth < runner.tree.depth else None
                sizes = runner.tree._children(depth), runner.tree.depth
                cause = cause_of(*sizes, depth, token in self._vocabulary, rank, sampled)
            self._trees[slot].append(
                Verified(
                    [tokens[node] for node in used],
                    [renumbered[parents[node]] for node in used],
                    [renumbered[node] for node in path[: depth + 1]],
                    draft_probs and [draft_probs[slot][node] for node in used],
                    [base_probs[slot][node] for node in used],
                    token,
                    rank,
                    cause,
                )
            )

    def _ranks(self, roots: Roots, chosen: Tensor, depths: Tensor) -> list[list[int]]:
        """The head drafts again, along each path. Nothing needs the first draft any more."""
        if (head := self.runner.head) is None:
            return []
        text = chosen[:, None, : min(int(depths.max()) + 1, self.runner.tree.depth)]
        return draft_ranks(head, self.runner.model.embed, roots, text, MAX_WIDTH)[:, 0].tolist()
