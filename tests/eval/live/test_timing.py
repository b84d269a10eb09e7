"""The baseline against itself, on a clock that only the model's passes move."""

from types import SimpleNamespace

import pytest
import torch

from drafthead import Decoder
from drafthead.data.readers.conversations import Conversation
from drafthead.decoding.runner import Runner
from drafthead.decoding.sampling import Sampling
from drafthead.eval.live.benchmark import run_benchmark
from drafthead.eval.live.timing import Transformers, time_decoder
from drafthead.eval.prompts import BenchSettings
from drafthead.eval.results import collect
from drafthead.models import hardware
from tests.helpers import DEVICE, chat_of, composed, with_stops, without_stops

PROMPTS = [Conversation(chat_of("why" + "?" * i), None, str(i)) for i in range(4)]
# The seconds of a pass, from how many all decoders have made before it, and how many its own has
MACHINES = {
    "steady": lambda before, own: 1,
    "slow to start": lambda before, own: 1000 * (before < 3) + 100 * (own < 3) + 1,
    "slowing down": lambda before, own: 1 + before,
}


@pytest.mark.skipif(DEVICE.type == "cuda", reason="a captured step does not move this clock")
@pytest.mark.parametrize("machine", MACHINES)
def test_the_baseline_against_itself_has_a_speedup_of_one(tiny, monkeypatch, machine):
    passes, seconds, step = [], [], Runner.step

    def timed(runner, *args):
        seconds.append(MACHINES[machine](len(passes), passes.count(runner)))
        passes.append(runner)
        step(runner, *args)

    monkeypatch.setattr(Runner, "step", timed)
    monkeypatch.setattr(hardware, "time", SimpleNamespace(perf_counter=lambda: sum(seconds)))
    decoder = Decoder(without_stops(tiny))
    settings = BenchSettings(**composed("eval", "bench.transformers_prompts=0")["bench"])
    trials = run_benchmark(decoder, PROMPTS, settings, Sampling(0.8), 6, seed=0)
    results = collect(trials, decoder)
    assert results["speedup"] == pytest.approx(1)
    assert results["end_to_end_speedup"] == pytest.approx(1)
    assert all(trial.speculative.token_ids == trial.plain.token_ids for trial in trials)


def test_the_clock_is_read_only_after_the_gpu_has_finished(monkeypatch):
    waited = []
    monkeypatch.setattr(torch.cuda, "synchronize", waited.append)
    monkeypatch.setattr(hardware, "time", SimpleNamespace(perf_counter=lambda: list(waited)))
    assert hardware.clock(torch.device("cuda:1")) == [torch.device("cuda:1")]


def test_transformers_stops_where_the_decoder_does(tiny):
    prompt, peer = [1, 9, 4], Transformers(tiny)
    (free,) = time_decoder(Decoder(tiny), [prompt], 12, Sampling(ignore_eos=True), 0)
    peer.model.generation_config.eos_token_id = eos = free.token_ids[8]
    peer.base = base = with_stops(tiny, [eos])
    lengths = []
    for sampling in (
        Sampling(),
        Sampling(ignore_eos=True),
        Sampling(stop_token_ids=free.token_ids[1:2]),
        Sampling(stop=tiny.chat.decode(free.token_ids[9:11]), ignore_eos=True),
        Sampling(temperature=1, min_p=1),  # which leaves only the likeliest token
    ):
        (ours,) = time_decoder(Decoder(base), [prompt], 12, sampling, 0)
        assert peer.time(prompt, 12, sampling, 0).token_ids == ours.token_ids, sampling
        lengths.append(len(ours.token_ids))
    assert max(lengths) == lengths[1] == 12
    assert sorted(lengths)[-2] < 12
