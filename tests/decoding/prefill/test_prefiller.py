import pytest

from drafthead import Decoder
from drafthead.decoding.prefill import prefiller
from tests.decoding.prefill.test_prefix_cache import SETTINGS, TREE, assert_same
from tests.helpers import random_head, random_prompts, without_stops


@pytest.fixture(scope="module")
def head(tiny):
    return random_head(tiny, "redrafter_attn")


@pytest.mark.parametrize("lengths", [[8], [9], [17], [41, 40, 35, 33, 1]], ids=str)
def test_chunks_give_what_one_pass_gives(tiny, head, monkeypatch, lengths):
    base, prompts = without_stops(tiny), random_prompts(*lengths)
    want = Decoder(base, head, TREE).generate(prompts, trace=True, **SETTINGS)
    sizes, forward = [], base.model.forward

    def recording(tokens, positions, cache, tree_mask=None, *rest, **more):
        sizes.extend([tokens.shape[1]] * (tree_mask is None))
        return forward(tokens, positions, cache, tree_mask, *rest, **more)

    monkeypatch.setattr(base.model, "prefill_chunk", 8)
    monkeypatch.setattr(base.model, "can_capture_prefill", False)
    monkeypatch.setattr(base.model, "forward", recording)
    assert_same(Decoder(base, head, TREE).generate(prompts, trace=True, **SETTINGS), want)
    assert max(sizes) == 8


def test_a_padded_bucket_fits_at_the_end_of_the_cache(tiny, head):
    """On a GPU these prefills are graphs, whose padding would reach past the context."""
    base, (prompt,) = without_stops(tiny), random_prompts(370)
    decoder = Decoder(base, head, TREE)
    decoder.generate([prompt[:365]], **SETTINGS)
    assert base.model.context_length < 365 + prefiller.BUCKETS[0]
    got = decoder.generate([prompt], trace=True, **SETTINGS)
    assert_same(got, Decoder(base, head, TREE).generate([prompt], trace=True, **SETTINGS))
