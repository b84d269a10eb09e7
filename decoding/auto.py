"""`tree=auto`: a node budget that suits the device, the batch and the length of its texts.

A pass over a few rows waits on launches and on reading the weights, so more rows cost little, up to
a point. Beyond it a node costs as much as a plain step's token, and is less likely to be kept. The
rule uses no timings, so the same call always takes the same steps.
"""

import math
from dataclasses import dataclass

import torch

SHORT_TEXT = 1024  # past this, a node's attention costs about as much as the rest of it
FEWEST = 4  # nodes that repay drafting at all


@dataclass(frozen=True)
class Room:
    nodes: int  # for one short text
    rows: int  # of a pass, over the whole batch


ROOM = {"cuda": Room(nodes=64, rows=256), "cpu": Room(nodes=8, rows=16)}


def node_budget(device: torch.device, batch: int = 1, length: int = 0) -> int:
    """A power of two, so that few graphs serve all calls; 1 is plain decoding."""
    room = ROOM[device.type]
    if batch * FEWEST > room.rows:
        return 1
    load = batch * max(length / SHORT_TEXT, 1)
    nodes = min(room.nodes / math.sqrt(load), room.rows / batch)
    return max(1 << max(round(math.log2(nodes)), 0), FEWEST)
