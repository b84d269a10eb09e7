from collections import ChainMap
from itertools import chain

import pytest

from drafthead import Decoder
from drafthead.data.distill.generator import TextGenerator
from drafthead.decoding.batch import Request
from drafthead.decoding.prefill import bulk
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.scheduler import Scheduler
from tests.helpers import random_prompts, without_stops

SYSTEM = list(range(10, 30))


@pytest.mark.parametrize("batch_size", [1, 3, 40])
def test_a_bulk_run_shares_the_prefix_and_writes_the_same_texts(tiny, monkeypatch, batch_size):
    tails = [*random_prompts(*[1 + i % 5 for i in range(2 * batch_size + 3)]), []]
    requests = [Request(SYSTEM + tail, 1 + i % 7, i, Sampling(1.0)) for i, tail in enumerate(tails)]
    usual = Decoder(tiny).scheduler
    want = ChainMap(*usual.run(requests, batch_size))
    offsets, write = [], Runner.write_requests
    monkeypatch.setattr(Runner, "write_requests", lambda *a: (offsets.append(a[3]), write(*a)))
    monkeypatch.setattr(bulk, "MAX_GROUP_TOKENS", 7 * (len(SYSTEM) + 5))
    ahead = Scheduler(usual.runner, bulk=True)
    assert ChainMap(*ahead.run(requests, batch_size)) == want
    first, *later, last = offsets  # of each pass, which is full however few batch slots are free
    assert {len(each) for each in (first, *later)} == {min(batch_size, 7)}
    assert set(first) == {0}
    assert set(chain(*later, last)) == {len(SYSTEM) - 1}
    assert not ahead.latest.batch.text.lengths.any()  # so that no step reads a finished one's cache


def test_host_work_is_done_once_and_between_steps(tiny):
    generator, done = TextGenerator(without_stops(tiny), 0), []
    items = generator.meanwhile(done.append(i) or i for i in range(100))
    generator.complete([[5, 6]], [4], 0.0, "")
    assert 3 <= len(done) < 100
    assert list(items) == done == list(range(100))


def test_a_run_ends_where_shorter_texts_allow_twice_the_batch(tiny, monkeypatch):
    generator, model = TextGenerator(without_stops(tiny), 0), tiny.model
    room = 2 * (model.new_cache(1, 200).nbytes + 8 * model.spec.vocab_size)
    monkeypatch.setattr(generator, "_cache_room", lambda: room)
    lengths = [10, 190, 150, 12, 130, 11]
    requests = {i: Request([5] * length, 10) for i, length in enumerate(lengths)}
    (long, long_size), (short, short_size) = generator._groups(requests)
    assert (long, long_size, short) == ([1, 2, 4], 2, [3, 5, 0])
    assert short_size > 8
    # A lone long text does not get a batch that is half empty.
    assert next(generator._groups({i: requests[i] for i in (0, 1, 3)})) == ([1, 3], 2)
