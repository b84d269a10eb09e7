import pytest
import torch

from drafthead import Decoder
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import Sampling
from drafthead.eval.live.timing import time_decoder
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import DEVICE, random_head, random_prompts, without_stops

TREE = {"nodes": 24, "width": 4, "depth": 3}
SETTINGS = {"max_new_tokens": 9, "seed": 1, "logprobs": True}


@pytest.fixture
def prefilled(monkeypatch):
    """How many tokens each prompt had left to prefill."""
    counts, write = [], Runner.write_requests

    def counting(runner, batch, requests, offsets):
        counts.extend(len(r.prompt) - at for r, at in zip(requests, offsets, strict=True))
        write(runner, batch, requests, offsets)

    monkeypatch.setattr(Runner, "write_requests", counting)
    return counts


@pytest.fixture(scope="module")
def base(tiny):
    return without_stops(tiny)


@pytest.fixture(scope="module")
def half(tiny_folder):
    return without_stops(load_pretrained(tiny_folder, "bfloat16", DEVICE))


def assert_same(got, want):
    for ours, fresh in zip(got, want, strict=True):
        assert (ours.token_ids, ours.runs) == (fresh.token_ids, fresh.runs)
        assert ours.logprobs == pytest.approx(fresh.logprobs, abs=1e-4)
        for step, other in zip(ours.trace or [], fresh.trace or [], strict=True):
            assert step.draft_probs == pytest.approx(other.draft_probs, abs=1e-4)


@pytest.mark.parametrize("kind", [None, "redrafter_attn", "eagle3"])
@pytest.mark.parametrize("size", [1, 3])
def test_a_second_turn_prefills_only_its_new_tokens(base, prefilled, kind, size):
    head, prompts = kind and random_head(base, kind), random_prompts(20, 19, 3)[:size]
    decoder = Decoder(base, head, TREE)
    first = zip(prompts, decoder.generate(prompts, **SETTINGS), strict=True)
    turns = [prompt + answer.token_ids + [7] * 5 for prompt, answer in first][::-1]
    prefilled.clear()
    got = decoder.generate(turns, trace=bool(head), **SETTINGS)
    assert prefilled == [1 + 5] * size  # the answer's last token was never in the cache
    assert_same(got, Decoder(base, head, TREE).generate(turns, trace=bool(head), **SETTINGS))


def test_prompts_that_share_part_or_none_of_the_last_text(base, prefilled):
    head, (prompt, other) = random_head(base, "redrafter_attn"), random_prompts(30, 28)
    decoder, prompts = Decoder(base, head, TREE), [[*prompt[:12], *[0] * 18], [0, *other], prompt]
    decoder.generate([prompt], **SETTINGS)
    prefilled.clear()
    got = decoder.generate(prompts, trace=True, **SETTINGS)
    assert sorted(prefilled) == [1, 19, 29]
    assert_same(got, Decoder(base, head, TREE).generate(prompts, trace=True, **SETTINGS))


def test_streams_reuse_a_prefix_and_leave_one(base, prefilled):
    decoder, (prompt,) = Decoder(base), random_prompts(20)
    texts = ["".join(decoder.stream(prompt, max_new_tokens=5)) for _ in range(2)]
    next(decoder.stream(prompt, max_new_tokens=50))  # dropped, so that nothing is left
    assert decoder.generate([prompt], max_new_tokens=5)[0].text == texts[0] == texts[1]
    assert prefilled == [20, 1, 1, 20]


def test_an_invariant_second_turn_is_a_fresh_decoders_to_the_bit(half, trained_head, prefilled):
    decoder, fresh = (Decoder(half, trained_head, TREE, invariant=True) for _ in range(2))
    (prompt,) = random_prompts(40)
    turn = prompt + decoder.generate([prompt], **SETTINGS)[0].token_ids + [7] * 5
    (got,), (want,) = (d.generate([turn], **SETTINGS) for d in (decoder, fresh))
    assert prefilled == [40, 6, len(turn)]
    assert (got.token_ids, got.logprobs) == (want.token_ids, want.logprobs)
    caches = (d.scheduler.latest.batch.cache.prefix(0, len(turn)) for d in (decoder, fresh))
    assert torch.equal(*(cache.data for cache in caches))


def test_in_half_precision_a_repeated_call_repeats_its_rounding(half, prefilled):
    decoder, (prompt,) = Decoder(half), random_prompts(80)
    first, again = (decoder.generate([prompt], **SETTINGS) for _ in range(2))
    turn = prompt + first[0].token_ids + [7] * 5
    second, second_again = (decoder.generate([turn], **SETTINGS) for _ in range(2))
    assert prefilled == [80, 80, 6, 6]
    assert (first, second) == (again, second_again)


def test_a_repeated_call_takes_no_prefix_from_another_of_its_prompts(half, prefilled):
    decoder, (prompt,) = Decoder(half), random_prompts(80)
    prompts = [prompt, [*prompt, 0, 0]]  # the second's text sorts before the first's
    decoder.generate(prompts, **SETTINGS)
    first = list(prefilled)
    decoder.generate(prompts, **SETTINGS)
    assert prefilled == first * 2


def test_timed_runs_prefill_whole_prompts(base, prefilled):
    decoder, prompts = Decoder(base), random_prompts(20)
    for _ in range(2):
        time_decoder(decoder, prompts, 4, Sampling(), 0)
    assert prefilled == [20, 20]
