"""The steps that greedy decoding would take to write a given text, found without decoding."""

import torch
from torch import Tensor

from drafthead.data.corpus import Corpus
from drafthead.data.packing import Packed, rows_in_order
from drafthead.decoding.expansion import Roots
from drafthead.decoding.trees import TreeBuilder
from drafthead.drafters.base import Drafter, reorder
from drafthead.kernels import ops
from drafthead.kernels.structs import History
from drafthead.models.base import BaseModel

LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 29}


@torch.no_grad()
def replay(model: BaseModel, head: Drafter, tree: TreeBuilder, corpus: Corpus) -> list[list[int]]:
    """For each example, how many tokens each step gives. The head has the model's dtype."""
    runs: list[list[int]] = [[] for _ in range(len(corpus))]
    lengths = corpus.answer_lengths
    for examples, row in rows_in_order(corpus, model.device):
        gains = _gains(model, head, tree, row).tolist()
        start = 0
        for index in examples:
            at, start = start, start + lengths[index] - 1
            while at < start:
                runs[index].append(gains[at])
                at += gains[at]
    return runs


def _gains(model: BaseModel, head: Drafter, tree: TreeBuilder, row: Packed) -> Tensor:
    """[A]: the tokens that a step would give, from every start at once."""
    _, features = model.forward(row.tokens, row.positions, layers=head.layers)
    state, context = head.begin(features, model.embed(row.tokens.roll(-1, 1)), row.positions, None)
    reach = tree.reach(head)
    # [A, P + 1]: each start's root, and the true tokens after it
    truth = torch.stack([row.tokens[0, row.after(1 + d)[0]] for d in range(reach + 2)], dim=1)
    at_once = max(LOGITS_AT_ONCE[model.device.type] // (tree.width * head.vocab_size), 1)
    accepted = []
    for starts, text in zip(row.starts.split(at_once, 1), truth.split(at_once), strict=True):
        history = History(row.tokens, starts - row.positions.gather(1, starts), starts + 1)
        roots = Roots(text[None, :, 0], reorder(state, starts), context, history=history)
        drafted = tree.build(head, model.embed, roots)
        accepted.append(ops.walk(drafted, text.gather(1, drafted.depths + 1), reach)[2])
    return torch.minimum(torch.cat(accepted) + 1, row.remaining[0])
