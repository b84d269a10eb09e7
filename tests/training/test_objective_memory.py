import dataclasses
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack
from drafthead.drafters.redrafter import ReDrafter
from drafthead.models.base import Projection
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective

VOCAB, HIDDEN = 152_000, 32


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made inside have held at one time."""

    now = most = 0

    def __init__(self):
        super().__init__()
        self.seen = weakref.WeakSet()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **kwargs or {})
        for storage in (x.untyped_storage() for x in tree_leaves(out) if torch.is_tensor(x)):
            if storage not in self.seen:
                self.seen.add(storage)
                self.add(storage.nbytes())
                weakref.finalize(storage, self.add, -storage.nbytes())
        return out

    def add(self, size):
        self.now += size
        self.most = max(self.most, self.now)


class Shapes:
    """A base model on the meta device, where a tensor has its size but takes no memory or time."""

    device, dtype, image_count = torch.device("meta"), torch.float32, 0
    output = Projection(torch.empty(VOCAB, HIDDEN, device=device))

    def embed(self, tokens):
        return self.output.weight[tokens]

    def forward(self, tokens, positions, layers):
        return self.embed(tokens), self.embed(tokens)


def peak_bytes(tiny, target, tokens, depth, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())  # meta has none
    spec = dataclasses.replace(tiny.model.spec, vocab_size=VOCAB)
    head = ReDrafter(spec, exit_dim=None, num_layers=1, rnn=True).to("meta")
    objective = Objective(Shapes(), head, LossSettings("kl", depth, 0.85, _target_=target))
    row = pack(Corpus.of([([1], [1] * (tokens - 1))]), [0]).to(Shapes.device)
    with Peak() as peak:
        objective(row)[0].backward()
    return peak.most


@pytest.mark.parametrize("target", [None, "tests.training.test_losses.PlainKL"])
def test_a_step_never_holds_the_logits_of_all_its_tokens(tiny, target, monkeypatch):
    small, large = (peak_bytes(tiny, target, *size, monkeypatch) for size in ((512, 1), (8192, 6)))
    assert large < 8192 * VOCAB * 4 / 4  # a quarter of one depth's logits
    assert large == pytest.approx(small, rel=0.2)
