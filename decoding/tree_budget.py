"""`tree=auto`: a node budget that suits the device, the batch and the length of its texts.

A forward pass over a few tokens is bound by launches and memory bandwidth, so more tokens cost
little. Once it is compute-bound, a node costs as much as a plain step's token and is less likely to
be accepted. The rule uses no timings, so the same call always takes the same steps.
"""

import math
from typing import NamedTuple

import torch

SHORT_TEXT = 1024  # past this, a node's attention costs about as much as the rest of it


class TokenBudget(NamedTuple):
    """Tokens in one forward pass, over the whole batch."""

    free: int  # that cost little more than one
    most: int  # with which a tree of four nodes, the least that repays drafting, still gains


TOKEN_BUDGET = {"cuda": TokenBudget(64, 256), "cpu": TokenBudget(8, 12)}


def node_budget(device: torch.device, batch: int = 1, length: int = 0, lookup: bool = False) -> int:
    """A power of two, so that few graphs serve all calls; 1 is plain decoding."""
    budget = TOKEN_BUDGET[device.type]
    if 4 * batch > budget.most:
        return 1
    share = budget.free / (batch * max(length / SHORT_TEXT, 1))
    # The first nodes are accepted so often that they are worth paying for, lookup's above all.
    least = 8 if (16 if lookup else 32) * batch <= budget.most else 4
    return max(2 ** round(math.log2(max(share, 1))), least)
