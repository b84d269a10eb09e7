import pytest
import torch
from torch import nn

from drafthead import Decoder, Drafter
from drafthead.decoding.batch import Request
from drafthead.decoding.prefill.prefiller import prefilled
from drafthead.decoding.sampling import SamplingMode
from tests.helpers import random_prompts


class Slots:
    """The least that a step needs of a head's cache."""

    def __init__(self, lengths):
        self.lengths = lengths

    def load(self, rows, other):
        self.lengths.index_copy_(0, rows, other.lengths)


class Watching(Drafter):
    """It has two output matrices and names no `max_depth`."""

    usual_depth = 2

    def __init__(self, base):
        super().__init__(base)
        self.heads = nn.ModuleList(nn.Linear(base.hidden_size, base.vocab_size) for _ in range(2))
        self.starts = []

    def new_cache(self, batch, slots):
        return Slots(self.output(0).new_zeros(batch, dtype=torch.int64))

    def begin(self, features, next_embeddings, positions, cache):
        self.starts.append(torch.stack([cache.lengths, positions[:, 0]]))
        return (features,), None

    def step(self, state, embeddings, depth, context):
        return state, state[0]

    def output(self, depth):
        return self.heads[depth].weight


@pytest.fixture
def runner(tiny):
    return Decoder(tiny, Watching(tiny.model.spec), {"nodes": 4, "depth": 2}).scheduler.runner


@torch.no_grad()
def test_any_cache_has_the_length_of_the_text_before_the_new_positions(runner, monkeypatch):
    monkeypatch.setattr(runner.model, "prefill_chunk", 3)
    batch = prefilled(runner, Request(*random_prompts(5), 8))
    for _ in range(3):
        runner.step(batch, SamplingMode())
    lengths, firsts = torch.cat(runner.head.starts, dim=1).tolist()
    assert lengths == firsts
    assert lengths[:4] == [0, 3, 4, 5]


def test_a_head_is_rounded_only_as_deep_as_it_has_matrices(runner):
    head = runner.head
    head._int8_outputs = {}
    assert [head.drafting_output(depth).kind for depth in range(2)] == ["int8"] * 2
