"""Validation: calibrating the head on held-out answers, and measuring its acceptance there."""

import copy
import logging
from typing import Any

from drafthead.data.corpus import Corpus
from drafthead.decoding.trees import TreeBuilder
from drafthead.drafters.base import Drafter
from drafthead.eval.metrics import acceptance_by_depth, tokens_per_step
from drafthead.eval.replay.chains import chain_metrics
from drafthead.eval.replay.replayer import Replayer
from drafthead.models.base import BaseModel
from drafthead.training.calibrate import calibrate

log = logging.getLogger(__name__)


def split_held_out(corpus: Corpus, held_out: int) -> tuple[Corpus, Corpus]:
    """The training set and the held-out set, which has at most a tenth of the answers."""
    if len(corpus) == 1:
        log.warning("There is one answer, so validation uses the text that is trained on.")
        return corpus, corpus
    return corpus.split(min(held_out, max(len(corpus) // 10, 1)))


def validate(
    model: BaseModel, head: Drafter, tree: TreeBuilder, held_out: Corpus, depth: int
) -> dict[str, Any]:
    """Sets `head.calibration`, and returns the metrics of greedy decoding: `tree` and chains."""
    as_decoded = copy.deepcopy(head).to(model.dtype).eval()
    head.calibration = as_decoded.calibration = calibrate(model, as_decoded, held_out, depth)
    replayer = Replayer(model, held_out, cache_bytes=0)
    runs = [run for example in replayer.runs(as_decoded, tree).values() for run in example]
    return {
        "tokens_per_step": tokens_per_step(runs),
        "acceptance_by_depth": acceptance_by_depth(runs, tree.depth),
        **chain_metrics(replayer, as_decoded),
    }
