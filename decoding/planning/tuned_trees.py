"""Which of a head's tuned trees serves a call. `tree=auto` prefers it to its estimate."""

from dataclasses import replace

import torch

from drafthead.drafters.base import Drafter
from drafthead.drafters.storage.tuned_trees import ANY, Setting

SHORT_TEXT = 1024  # up to this length, attention is a small part of a step


def tuned_sizes(
    head: Drafter | None,
    device: torch.device,
    batch: int,
    length: int,
    lookup: bool,
    quant: str | None = None,
    invariant: bool = False,
) -> dict[str, int] | None:
    """For a head with the model's dtype. A much longer text than was timed costs more a node."""
    if head is None or not head.tuned:
        return None
    own = Setting.of(device, head.like().dtype, batch, lookup, quant, invariant)
    for setting in (own, replace(own, quant=ANY, invariant=ANY)):
        for tuned in head.tuned:
            if tuned.setting == setting and length <= max(2 * tuned.text_length, SHORT_TEXT):
                return {"nodes": tuned.nodes, "width": tuned.width, "depth": tuned.depth}
    return None
