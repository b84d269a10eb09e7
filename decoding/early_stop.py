"""A search that drafts deep only while the head is sure of its paths."""

from contextlib import ExitStack
from functools import partial

from drafthead.decoding.expansion import top_tokens
from drafthead.drafters.base import Drafter
from drafthead.drafters.search import BeamSearch, Embed, Roots
from drafthead.kernels import ops
from drafthead.kernels.cuda_graphs import needed_if_any
from drafthead.kernels.structs import Candidates

CHECK_EVERY = 3  # depths; more checks would cost about what they save
MOST_CHILDREN = 8  # below the root; 16 add 0.2% to τ, and each is a round of the top-k kernel


def children_at(depth: int, width: int) -> int:
    return min(width, MOST_CHILDREN) if depth else width


class StoppingSearch(BeamSearch):
    """The frontier's probabilities add up to the chance that a step accepts this depth.

    A tree gets no deeper nodes once that is under `min_confidence`, whatever its batch holds. The
    work is skipped once every tree has stopped.
    """

    def __init__(
        self, head: Drafter, roots: Roots, width: int, depth: int, spare: int, min_confidence: float
    ) -> None:
        k = min(width, head.vocab_size)
        super().__init__(roots, partial(top_tokens, head), width, k, depth, spare)
        self._head, self._min_confidence = head, min_confidence
        self._branches = ExitStack()  # each holds the rest of the search
        self._held: list[object] = []  # so that no branch frees a tensor that was made outside it

    def _children(self, depth: int) -> int:
        return children_at(depth, self.k)

    def run(self, embed: Embed) -> Candidates:
        with self._branches:
            self._head.propose_candidates(embed, self._roots, self)
        return self.pool

    def goes_on(self, *held: object) -> bool:
        if not self.extended or self.extended % CHECK_EVERY:
            return True
        rest = self._size_after(self.extended), self._size_after(self.depth)
        self.frontier, sure = ops.stop_unsure(self.pool, *rest, self.frontier, self._min_confidence)
        self._held += [*held, self.frontier, self.tokens, self._origins, self._shared]
        return self._branches.enter_context(needed_if_any(sure))
