from collections import ChainMap

import pytest
import torch

from drafthead import Decoder
from drafthead.decoding.batch import Request
from drafthead.decoding.sampling import Sampling
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import DEVICE, random_prompts, without_stops

TOKENS = 40


@pytest.fixture(scope="module")
def half(tiny_folder):
    return without_stops(load_pretrained(tiny_folder, "bfloat16", DEVICE))


def cache_after(decoder, prompts, sampling):
    """The first prompt's keys and values, which hold every bit that its answer rests on."""
    requests = [Request(prompt, TOKENS, seed, sampling) for seed, prompt in enumerate(prompts)]
    answers = ChainMap(*decoder.scheduler.run(requests, len(prompts)))
    batch = decoder.scheduler.latest.batch
    return answers[0], batch.cache.data[:, :, 0, :, : len(prompts[0]) + TOKENS - 1].clone()


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling(0.7, 20, 0.9, 1.2)], ids=["greedy", "hot"]
)
def test_no_tree_or_batch_changes_a_bit_in_half_precision(half, trained_head, sampling):
    prompts = random_prompts(7, 30, 2)
    want, cached = cache_after(Decoder(half, invariant=True), prompts[:1], sampling)
    for tree, lookup, rows in (({"nodes": 20}, True, 1), ({"kind": "beam", "width": 2}, False, 3)):
        decoder = Decoder(half, trained_head, tree, lookup=lookup, invariant=True)
        got, kept = cache_after(decoder, prompts[:rows], sampling)
        assert got.token_ids == want.token_ids
        assert len(got.runs) < len(want.runs)
        assert torch.equal(kept, cached)
