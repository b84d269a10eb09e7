import pytest

from drafthead import Decoder
from drafthead.decoding import scheduler
from drafthead.decoding.prefill import bulk
from drafthead.decoding.runner import Runner
from tests.decoding.prefill.test_prefix_cache import SETTINGS, TREE, assert_same
from tests.helpers import random_head, random_prompts

SYSTEM = list(range(10, 30))


@pytest.mark.parametrize("kind", [None, "redrafter", "redrafter_attn", "eagle3", "dflash"])
def test_a_long_queue_is_prefilled_ahead_and_takes_the_same_steps(tiny, monkeypatch, kind):
    prompts = [SYSTEM + tail for tail in random_prompts(*[1 + 7 * i % 23 for i in range(14)])]
    head = kind and random_head(tiny, kind)
    settings = SETTINGS | {"batch_size": 3, "temperature": 0.8, "trace": True}
    want = Decoder(tiny, head, TREE).generate(prompts, **settings)
    passes, write = [], Runner.write_requests

    def recording(runner, batch, requests, offsets):
        passes.append(([len(r.prompt) for r in requests], set(offsets)))
        write(runner, batch, requests, offsets)

    monkeypatch.setattr(Runner, "write_requests", recording)
    monkeypatch.setattr(bulk, "SMALL_BATCH_TOKENS", 5 * 43)
    monkeypatch.setattr(scheduler, "gains_by_prefilling_ahead", lambda *_: True)
    decoder = Decoder(tiny, head, TREE)
    assert_same(decoder.generate(prompts, **settings), want)
    lengths, offsets = zip(*passes, strict=True)
    assert [n for group in lengths for n in group] == sorted(map(len, prompts), reverse=True)
    assert max(map(len, lengths)) > 3
    assert offsets == ({0}, *[{len(SYSTEM) - 1}] * (len(passes) - 1))

    again = settings | {"batch_size": 14}  # which reuses what that call left in its batch
    assert_same(decoder.generate(prompts, **again), want)


def test_a_pass_of_short_prompts_is_bounded_by_the_batch_size(tiny, monkeypatch):
    sizes, write = [], Runner.write_requests
    monkeypatch.setattr(Runner, "write_requests", lambda *a: (sizes.append(len(a[2])), write(*a)))
    monkeypatch.setattr(scheduler, "gains_by_prefilling_ahead", lambda *_: True)
    Decoder(tiny).generate(random_prompts(*[2] * 40), max_new_tokens=1, batch_size=2)
    assert sizes == [16, 16, 8]


@pytest.mark.parametrize(("fitting", "size"), [(1000, 16), (20, 5), (1, 2)])
def test_a_huge_batch_takes_larger_passes_if_their_states_fit(tiny, monkeypatch, fitting, size):
    prompts, settings = random_prompts(*[4] * 64), {"max_new_tokens": 2, "batch_size": 64}
    want = Decoder(tiny).generate(prompts, **settings)
    sizes, write = [], Runner.write_requests
    monkeypatch.setattr(Runner, "write_requests", lambda *a: (sizes.append(len(a[2])), write(*a)))
    monkeypatch.setattr(bulk, "MAX_GROUP_TOKENS", 8)
    monkeypatch.setattr(bulk, "MAX_PASS_STATES", fitting * tiny.model.spec.hidden_size)
    monkeypatch.setattr(scheduler, "gains_by_prefilling_ahead", lambda *_: True)
    got = Decoder(tiny).generate(prompts, **settings)
    assert [each.token_ids for each in got] == [each.token_ids for each in want]
    assert sizes[0] == size
