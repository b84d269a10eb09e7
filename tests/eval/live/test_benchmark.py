import json
from dataclasses import replace

import pytest
import torch

from drafthead import Decoder
from drafthead.data.readers.conversations import Conversation
from drafthead.decoding.sampling import Sampling
from drafthead.eval.live.benchmark import Difference, first_difference, run_benchmark
from drafthead.eval.live.timing import Timed
from drafthead.eval.prompts import BenchSettings
from drafthead.eval.report.terminal import print_results
from drafthead.eval.results import collect, summarize
from tests.helpers import DEVICE, chat_of, composed, reference_model

MARKUP = "[/red]:smile:"
PROMPTS = [
    Conversation(chat_of(text), category, text)
    for text, category in [("one", "maths"), ("two", MARKUP), ("three", "maths"), ("four", None)]
]


@pytest.fixture(scope="module")
def decoder(tiny, trained_head):
    return Decoder(tiny, trained_head, {"nodes": 16})


@pytest.fixture(scope="module")
def trials(decoder):
    settings = BenchSettings(**composed("eval")["bench"])
    return run_benchmark(decoder, PROMPTS, settings, Sampling(), 16, seed=0)


@pytest.fixture
def shown(decoder, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")

    def show(trials):
        print_results(collect(trials, decoder))
        return capsys.readouterr().out

    return show


def test_all_three_decoders_are_timed_on_the_same_tokens(trials):
    assert [trial.transformers is not None for trial in trials] == [True, True, False, True]
    for trial in trials:
        for timed in filter(None, (trial.speculative, trial.plain, trial.transformers)):
            assert timed.token_ids == trial.plain.token_ids
            assert sum(timed.runs) == len(timed.token_ids) - 1
            assert min(timed.prefill_seconds, timed.decode_seconds) > 0


def test_results_are_json_with_a_row_for_each_group(trials, decoder):
    results = json.loads(json.dumps(collect(trials, decoder), allow_nan=False))
    sizes = {name: row["prompts"] for name, row in results["groups"].items()}
    assert sizes == {"maths": 2, MARKUP: 1, "other": 1}
    assert results["equal_to_plain"] == results["prompts"] == 4


def test_rates_divide_the_sums_and_leave_out_the_prefill(trials):
    long = {"speculative": Timed([0] * 8, [4, 1, 2], 1, 1), "plain": Timed([0] * 8, [1] * 7, 1, 4)}
    short = {"speculative": Timed([0] * 2, [1], 1, 1), "plain": Timed([0] * 2, [1], 1, 4)}
    row = summarize([replace(trials[0], transformers=None, **t) for t in (long, short)], depth=3)
    assert (row["tokens_per_step"], row["tokens_per_second"], row["speedup"]) == (2, 4, 4)
    assert row["end_to_end_speedup"] == 2.5
    assert row["speedup_over_transformers"] is None


@torch.no_grad()
def test_a_difference_has_its_position_and_logit_margin(tiny):
    logits = reference_model(tiny)(torch.tensor([[5, 6, 7, 8]], device=DEVICE)).logits[0, -1]
    difference = first_difference(tiny.model, [5, 6], [7, 8, 9, 3], [7, 8, 20])
    assert difference.position == 2
    assert difference.logit_margin == pytest.approx(abs(float(logits[9] - logits[20])), abs=1e-4)
    assert first_difference(tiny.model, [5, 6], [7, 8], [7, 8]) is None


def test_when_sampling_the_margin_is_zero_where_the_choice_flips(tiny, decoder):
    """Halve a range of temperatures until its two ends choose differently by a hair."""

    def token(temperature):
        (result,) = decoder.generate([[5, 6]], max_new_tokens=1, temperature=temperature, seed=3)
        return result.token_ids

    cold, hot = 0.01, 50.0
    assert token(cold) != token(hot)
    for _ in range(22):
        middle = (cold + hot) / 2
        cold, hot = (middle, hot) if token(middle) == token(cold) else (cold, middle)
    pair = (tiny.model, [5, 6], token(cold), token(hot))
    assert first_difference(*pair, Sampling(cold), 3).logit_margin < 1e-3
    assert first_difference(*pair).logit_margin > 1e-2


def test_a_difference_reaches_the_results_and_the_table(trials, decoder, shown):
    differing = [replace(trials[0], difference=Difference(5, 0.0625)), *trials[1:]]
    answer = collect(differing, decoder)["answers"][0]
    assert answer["difference"] == {"position": 5, "logit_margin": 0.0625}
    assert "3/4" in shown(differing)
    assert "0.0625" in shown(differing)


def test_a_category_that_looks_like_markup_stays_text(trials, shown):
    assert MARKUP in shown(trials)


@pytest.mark.parametrize(
    ("seconds", "verdict"), [(0.5, "A speedup"), (0.99, "No speedup"), (2, "No speedup")]
)
def test_the_verdict_claims_a_speedup_only_beyond_the_noise(trials, shown, seconds, verdict):
    ours, plain = Timed([0] * 3, [2], 1, seconds), Timed([0] * 3, [1, 1], 1, 1)
    assert verdict in shown([replace(trials[0], speculative=ours, plain=plain)])


def test_answers_of_one_token_give_no_speed(trials, shown):
    timed = Timed([0], [], 1, 0)
    assert "no speed to compare" in shown([replace(trials[0], speculative=timed, plain=timed)])
