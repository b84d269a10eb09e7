import json
from dataclasses import replace
from unittest.mock import Mock

import pytest

from drafthead import Decoder
from drafthead.decoding.sampling import Sampling
from drafthead.eval.evaluator import Evaluator
from drafthead.eval.live import benchmark
from drafthead.eval.replay import transcript
from drafthead.kernels import ops
from tests.eval.evaluating import column, task


@pytest.fixture(scope="module")
def decoder(tiny, trained_head):
    return Decoder(tiny, trained_head, {"nodes": 16})


@pytest.mark.parametrize(
    ("sampling", "tree", "batch_size"),
    [(Sampling(), {"nodes": 16}, 1), (Sampling(0.8, top_k=9), None, 2)],
    ids=["greedy", "sampled, automatic, batched"],
)
def test_replay_has_the_live_steps_over_two_turns_and_no_times(
    tiny, trained_head, tmp_path, sampling, tree, batch_size
):
    both = task(sampling, batch_size=batch_size)
    live = Evaluator().live(Decoder(tiny, trained_head, tree), both)
    replayed = Evaluator().replay(Decoder(tiny, trained_head, tree), both, tmp_path)
    assert column(live, "turn") == [1, 1, 1, 2]
    assert live["tokens_per_step"] > 1
    for key in ("prompt", "seed", "token_ids", "runs"):
        assert column(replayed, key) == column(live, key)
    for key in ("tokens_per_step", "acceptance_by_depth", "tree", "drawn_tree", "samples"):
        assert replayed[key] == live[key]
    assert replayed["chain_tokens_per_step"] == live["chain_tokens_per_step"]
    for key in ("speedup", "tokens_per_second", "time_to_first_token", "equal_to_plain"):
        assert live[key] > 0
        assert replayed[key] is None
    assert (live["rejection_sampling_acceptance"] is None) == sampling.greedy
    assert 0 < live["drafting_share"] <= 1
    assert live["definitions"].keys() <= live.keys()
    json.dumps([live, replayed], allow_nan=False)


def test_plain_decoding_is_timed_once_for_each_setting_that_changes_it(tiny, decoder, monkeypatch):
    monkeypatch.setattr(benchmark, "time_decoder", timed := Mock(wraps=benchmark.time_decoder))
    evaluator, seconds = Evaluator(), []

    def times_plain(decoder, task, tokens=3):
        timed.reset_mock()
        results = evaluator.live(decoder, replace(task, max_new_tokens=tokens))
        seconds.append(column(results, "plain_decode_seconds"))
        assert results["equal_to_plain"] == 4
        ran = any(not call.args[0].scheduler.runner.depth for call in timed.call_args_list)
        assert results["baseline_shared"] != ran
        return ran

    lookup = Decoder(tiny, None, {"nodes": 16}, lookup=True)
    assert times_plain(decoder, task())
    assert not times_plain(lookup, task(seed=1))
    assert seconds[0] == seconds[1]
    assert times_plain(decoder, task(Sampling(0.8)))
    assert times_plain(decoder, task(Sampling(0.8), seed=1))
    assert times_plain(decoder, task(), tokens=2)
    assert not times_plain(decoder, task())
    assert times_plain(decoder, task(share_baseline=False))
    assert times_plain(decoder, task(share_baseline=False))


def test_replays_answers_are_written_once_unless_they_would_differ(decoder, tmp_path, monkeypatch):
    monkeypatch.setattr(transcript, "TreeDecoder", plain := Mock(wraps=transcript.TreeDecoder))

    def writes(task):
        plain.reset_mock()
        return column(Evaluator().replay(decoder, task, tmp_path), "token_ids"), plain.called

    first, _ = writes(task())
    assert writes(task(seed=5)) == (first, False)
    for path in tmp_path.iterdir():
        path.write_bytes(b"damaged")
    assert writes(task()) == (first, True)
    assert writes(task(Sampling(0.8)))[1]
    assert writes(task(Sampling(0.8), seed=5))[1]


def test_the_drawn_tree_and_the_samples_are_the_steps_that_were_taken(tiny, decoder):
    results = Evaluator().live(decoder, task())
    for sample in results["samples"]:
        answer = results["answers"][sample["answer"]]
        assert "".join(sample["pieces"]) == answer["text"]
        assert len(sample["pieces"]) == len(answer["runs"]) + 1
    tree = results["drawn_tree"]
    answer, path = results["answers"][tree["answer"]], tree["accepted"]
    root = sum(answer["runs"][: tree["step"]])
    written = [tiny.chat.tokenizer.decode([token]) for token in answer["token_ids"]]
    assert len(tree["tokens"]) == 16
    assert len(path) >= answer["runs"][tree["step"]] > 1
    assert [tree["tokens"][node] for node in path] == written[root : root + len(path)]
    assert [tree["parents"][node] for node in path[1:]] == path[:-1]


def test_replay_asks_for_no_kernel_that_is_compiled_for_each_tree(decoder, tmp_path, monkeypatch):
    evaluator, asked = Evaluator(), set()
    evaluator.replay(decoder, task(), tmp_path)  # plain decoding answers, with all its kernels
    monkeypatch.setattr(ops, "uses_triton", lambda device: True)

    class Kernels:
        def __getattr__(self, name):
            asked.add(name)
            return getattr(ops, name).__wrapped__

    monkeypatch.setattr(ops, "_import_kernels", lambda on_gpu: None)
    monkeypatch.setattr(ops, "fused", Kernels(), raising=False)
    evaluator.replay(decoder, task(), tmp_path)
    assert "top_tokens" in asked
    assert not asked & {"grow_tree", "select_tree", "accept_path"}
