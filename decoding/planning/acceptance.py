"""The tokens per step that a best-first tree is expected to give, from one measured tree.

    scarcity at depth d    = hypot(1 / width, 1.5 d / (nodes - 1))
    chance of reaching it  = exp(-d^1.25 · miss · (miss + 0.6 · scarcity^0.75))

`miss` stands for a head's own quality. A depth is short of candidates for lack of either width or
nodes. The form is fitted to replays of six heads that give from 1.5 to 4.9 tokens per step.
"""

import bisect
import math
from dataclasses import dataclass
from typing import Any

from drafthead.drafters.base import Drafter
from drafthead.models.cache import MAX_DEPTH

MISSES = [0.02 * 1.01**i for i in range(500)]  # from a nearly perfect head to a useless one


@dataclass(frozen=True)
class Acceptance:
    miss: float

    def tokens_per_step(self, nodes: int, width: int, depth: int) -> float:
        def chance(d: int) -> float:
            scarcity = math.hypot(1 / width, 1.5 * d / (nodes - 1))
            return math.exp(-(d**1.25) * self.miss * (self.miss + 0.6 * scarcity**0.75))

        return 1 + sum(map(chance, range(1, min(depth, nodes - 1, MAX_DEPTH) + 1)))

    @classmethod
    def measured(cls, tokens: float, nodes: int, width: int, depth: int) -> "Acceptance":
        def shortfall(miss: float) -> float:
            return tokens - cls(miss).tokens_per_step(nodes, width, depth)

        return cls(MISSES[bisect.bisect(MISSES, 0.0, hi=len(MISSES) - 1, key=shortfall)])

    @classmethod
    def of(cls, head: Drafter) -> "Acceptance":
        """By the held-out result that training stored with it, if there is one."""
        history: Any = head._history
        match history:
            case {
                "tokens_per_step": float(tokens) | int(tokens),
                "tree": {"nodes": int(nodes), "width": int(width), "depth": int(depth)},
            } if tokens >= 1 and min(nodes - 1, width, depth) >= 1:
                return cls.measured(tokens, nodes, width, depth)
        return UNKNOWN_HEAD


UNKNOWN_HEAD = Acceptance.measured(4.3, nodes=64, width=16, depth=6)  # as EAGLE-3 gives
# Lookup gives from 1.1 to 1.9, as the text repeats itself.
LOOKUP_ALONE = Acceptance.measured(1.4, nodes=16, width=1, depth=15)
