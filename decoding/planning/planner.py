"""`tree=auto`: for each call, the tree with the most expected tokens per second.

It uses no timings, so the same call always takes the same steps.
"""

import itertools
import math
from dataclasses import replace
from functools import partial

from drafthead.decoding.early_stop import CHECK_EVERY
from drafthead.decoding.planning.acceptance import LOOKUP_ALONE, Acceptance
from drafthead.decoding.planning.step_cost import StepCost
from drafthead.decoding.planning.tuned_trees import SHORT_TEXT, tuned_sizes
from drafthead.decoding.trees import (
    FIXED_BUDGET,
    MAX_PATH,
    BestFirst,
    Lookup,
    TreeBuilder,
    deepest,
    make_tree,
)
from drafthead.drafters.base import Drafter
from drafthead.kernels.cuda_graphs import has_conditional_nodes
from drafthead.models.base import BaseModel

NODES, WIDTHS = (2, 4, 8, 16, 32, 64, 128), (1, 2, 4, 8, 16)
EXTRA_DEPTH = 3  # a head drafts well for so many depths past those that it was trained for
LEAST_GAIN = 1.05  # over plain decoding, since the estimates are rough
LEAST_STOPPING_NODES = 16  # a smaller tree has no room for a deep path
LEAST_STOPPING_SECONDS = 1.1e-3  # of a step, of which each check then takes under 1%
# Fitted to replays of the shipped head on the built-in prompts:
DEPTH_YIELD = 0.4  # the tokens that a further depth adds, over the confidence at the last check
LOOKUP_YIELD = 0.4  # lookup's share of the tokens that a search as deep as its chains would add
MOST_CONFIDENCE = 0.7  # asking for more stopped too many searches at the first check
HALF_AN_ANSWER = 128  # tokens
TOY_WEIGHTS = 10_000_000  # in its layers: such a model serves to try drafting, and gains nothing
FIXED_BATCH = {"cuda": 64, "cpu": 3}  # the largest that shares a fixed budget of nodes


class Planner:
    """For a frozen head, lookup, or both."""

    def __init__(
        self,
        model: BaseModel,
        head: Drafter | None,
        lookup: bool,
        invariant: bool = False,
        exact: bool = True,  # the acceptance rule, to which a head is calibrated
    ) -> None:
        self.model, self.head, self.lookup, self.invariant = model, head, lookup, invariant
        self.cost = StepCost.of(model, head)
        self.acceptance = Acceptance.of(head) if head else None
        self.stops_early = exact and _gains_by_stopping(model, head)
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
        call = _round_up(batch), _context(_round_up(batch), length)
        if call not in self._planned:
            tree, stops = self._fastest(*call), batch == 1 and self.stops_early
            self._planned[call] = self._stopping(tree, call[1]) if stops else tree
        return self._planned[call]

    def _stopping(self, tree: TreeBuilder, context: int) -> TreeBuilder:
        """A deeper search, which stops where a depth would add less than its time is worth."""
        if tree.nodes < LEAST_STOPPING_NODES or tree.depth < CHECK_EVERY:
            return tree
        assert isinstance(tree, BestFirst)
        assert self.acceptance is not None
        tokens, width, depth = self.acceptance.tokens_per_step, tree.width, tree.depth
        seconds = partial(self.cost.seconds, 1, context)
        if seconds(tree.nodes, width, depth) < LEAST_STOPPING_SECONDS:
            return tree
        # At the same mean cost it reaches deeper than a fixed search, which may repay more nodes.
        nodes = max(
            (count for count in NODES if count >= tree.nodes),
            key=lambda n: tokens(n, width, depth + CHECK_EVERY) / seconds(n, width, depth),
        )
        step, longer = (seconds(nodes, width, depth + i) for i in (0, 1))
        worth = tokens(nodes, width, depth) * (longer - step) / step
        least = round(min(worth / DEPTH_YIELD, MOST_CONFIDENCE), 2)
        return replace(tree, nodes=nodes, depth=deepest(self.head, nodes), min_confidence=least)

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
        widest, depths = (self.head.vocab_size, useful_depth(self.head)) if self.head else (1, 1)
        chains = {nodes: Lookup(length=min(nodes - 1, MAX_PATH)) for nodes in NODES}
        return [
            BestFirst(nodes, width, depth, chains[nodes] if self.lookup else None)
            for nodes, width, depth in itertools.product(NODES, WIDTHS, range(1, depths + 1))
            if width <= widest and max(width, depth) < nodes
        ]


def useful_depth(head: Drafter) -> int:
    """The deepest search that is worth considering."""
    trained = max(head.usual_depth, len(head.calibration))
    return min(head.max_depth or trained + EXTRA_DEPTH, MAX_PATH)


def _gains_by_stopping(model: BaseModel, head: Drafter | None) -> bool:
    """The step's graph must be able to skip depths, and the head's probabilities must be fitted."""
    skips = model.can_capture_step and has_conditional_nodes(model.device)
    return skips and head is not None and head.can_stop_early and len(head.calibration) > 1


def _context(batch: int, length: int) -> int:
    """The tokens of text that a step is planned for, from the prompts' mean `length`."""
    return _round_up(max(length, SHORT_TEXT // batch, 2 * HALF_AN_ANSWER)) // 2 + HALF_AN_ANSWER


def _round_up(count: int) -> int:
    """To a power of two."""
    return 1 << (count - 1).bit_length()
