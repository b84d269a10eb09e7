"""`tree=auto`: for each call, the tree with the most expected tokens per second.

It uses no timings, so the same call always takes the same steps.
"""

import itertools
import math

from drafthead.decoding.planning.acceptance import LOOKUP_ALONE, Acceptance
from drafthead.decoding.planning.step_cost import StepCost
from drafthead.decoding.planning.tuned_trees import SHORT_TEXT, tuned_sizes
from drafthead.decoding.trees import (
    FIXED_BUDGET,
    MAX_PATH,
    BestFirst,
    Lookup,
    TreeBuilder,
    make_tree,
)
from drafthead.drafters.base import Drafter
from drafthead.models.base import BaseModel

NODES, WIDTHS = (2, 4, 8, 16, 32, 64, 128), (1, 2, 4, 8, 16)
EXTRA_DEPTH = 3  # a head drafts well for so many depths past those that it was trained for
LEAST_GAIN = 1.05  # over plain decoding, since the estimates are rough
LOOKUP_YIELD = 0.4  # lookup's share of the tokens that a search as deep as its chains would add
HALF_AN_ANSWER = 128  # tokens
TOY_WEIGHTS = 10_000_000  # in its layers: such a model serves to try drafting, and gains nothing
FIXED_BATCH = {"cuda": 64, "cpu": 3}  # the largest that shares a fixed budget of nodes


class Planner:
    """For a frozen head, lookup, or both."""

    def __init__(
        self, model: BaseModel, head: Drafter | None, lookup: bool, invariant: bool = False
    ) -> None:
        self.model, self.head, self.lookup, self.invariant = model, head, lookup, invariant
        self.cost = StepCost.of(model, head)
        self.acceptance = Acceptance.of(head) if head else None
        self._planned: dict[tuple[int, int], TreeBuilder] = {}
        self.has_fixed_budget = (
            model.layer_weights.dense + model.layer_weights.experts < TOY_WEIGHTS
        )

    def tree(self, batch: int = 1, length: int = 0) -> TreeBuilder:
        """For so many prompts of this mean length."""
        model, head, device = self.model, self.head, self.model.device
        sizes = tuned_sizes(head, device, batch, length, self.lookup, model.quant, self.invariant)
        if not sizes and self.has_fixed_budget:
            share = max(FIXED_BUDGET[device.type] >> round(math.log2(batch)), 4)
            sizes = {"nodes": share if batch <= FIXED_BATCH[device.type] else 1}
        if sizes:
            return make_tree(sizes, device, head, self.lookup)
        # Each tree has its own kernels and graphs, so calls of about one size share a tree.
        batch = _round_up(batch)
        length = _round_up(max(length, SHORT_TEXT // batch, 2 * HALF_AN_ANSWER))
        if (batch, length) not in self._planned:
            self._planned[batch, length] = self._fastest(batch, length // 2 + HALF_AN_ANSWER)
        return self._planned[batch, length]

    def speedup(self, tree: TreeBuilder, batch: int, context: int) -> float:
        """As expected over plain decoding, with `context` tokens of text in each sequence."""
        chain = tree.lookup.length if tree.lookup else 0
        tokens = LOOKUP_ALONE.tokens_per_step(tree.nodes, 1, chain)
        if self.acceptance:
            own, deep = (
                self.acceptance.tokens_per_step(tree.nodes, tree.width, depth)
                for depth in (tree.depth, max(tree.depth, chain))
            )
            tokens = max(tokens, own + min(LOOKUP_YIELD * (deep - own), tokens - 1))
        step = self.cost.seconds(batch, context, tree.nodes, tree.width, tree.depth, chain)
        return tokens * self.cost.seconds(batch, context, 1) / step

    def _fastest(self, batch: int, context: int) -> TreeBuilder:
        best = max(self._candidates(), key=lambda tree: self.speedup(tree, batch, context))
        pays = self.speedup(best, batch, context) >= LEAST_GAIN
        return best if pays else make_tree({"nodes": 1}, self.model.device)

    def _candidates(self) -> list[TreeBuilder]:
        widest, deepest = (self.head.vocab_size, useful_depth(self.head)) if self.head else (1, 1)
        chains = {nodes: Lookup(length=min(nodes - 1, MAX_PATH)) for nodes in NODES}
        return [
            BestFirst(nodes, width, depth, chains[nodes] if self.lookup else None)
            for nodes, width, depth in itertools.product(NODES, WIDTHS, range(1, deepest + 1))
            if width <= widest and max(width, depth) < nodes
        ]


def useful_depth(head: Drafter) -> int:
    """The deepest search that is worth considering."""
    trained = max(head.usual_depth, len(head.calibration))
    return min(head.max_depth or trained + EXTRA_DEPTH, MAX_PATH)


def _round_up(count: int) -> int:
    """To a power of two."""
    return 1 << (count - 1).bit_length()
