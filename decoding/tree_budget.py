"""`tree=auto`: a node budget that suits the device, the batch and the length of its texts.

A pass over a few rows waits on launches and on reading the weights, so more rows cost little, up to
a point. Beyond it a node costs as much as a plain step's token, and is less likely to be kept. The
rule uses no timings, so the same call always takes the same steps.
"""

import math
from typing import NamedTuple

import torch

SHORT_TEXT = 1024  # past this, a node's attention costs about as much as the rest of it


class Room(NamedTuple):
    """Rows of a pass, over the whole batch."""

    free: int  # that cost little more than one
    most: int  # with which a tree of four nodes, the least that repays drafting, still gains


ROOM = {"cuda": Room(64, 256), "cpu": Room(8, 12)}


def node_budget(device: torch.device, batch: int = 1, length: int = 0, lookup: bool = False) -> int:
    """A power of two, so that few graphs serve all calls; 1 is plain decoding."""
    room = ROOM[device.type]
    if 4 * batch > room.most:
        return 1
    share = room.free / (batch * max(length / SHORT_TEXT, 1))
    # The first nodes are accepted so often that they are worth paying for, lookup's above all.
    least = 8 if (16 if lookup else 32) * batch <= room.most else 4
    return max(2 ** round(math.log2(max(share, 1))), least)
