import json

import pytest

from drafthead import Decoder
from drafthead.data.corpus import Corpus
from drafthead.decoding.sampling import Sampling
from drafthead.eval.evaluator import Evaluator
from drafthead.eval.metrics import tokens_per_step
from drafthead.eval.replay.chains import best_length, chain_metrics
from drafthead.eval.replay.replayer import LIMITS, Limits, Replayer
from tests.commands.running import evaluate, train
from tests.eval.evaluating import task
from tests.helpers import random_head, random_prompts


@pytest.mark.parametrize("limits", [LIMITS["cpu"], Limits(70, 4000, True)], ids=str)
def test_each_length_has_the_tokens_per_step_of_decoding_with_it(tiny, trained_head, limits):
    prompts, live = random_prompts(4, 4, 4, 9, 40), {}
    for length in (1, 3, 8):
        decoder = Decoder(tiny, trained_head, {"kind": "beam", "width": 1, "depth": length})
        results = decoder.generate(prompts, max_new_tokens=24)
        live[length] = tokens_per_step([run for result in results for run in result.runs])
    corpus = Corpus.of(zip(prompts, (result.token_ids for result in results), strict=True))
    found = chain_metrics(Replayer(tiny.model, corpus, limits=limits), decoder.head)
    assert len(found["chain_tokens_per_step"]) == 8
    assert {length: found["chain_tokens_per_step"][length - 1] for length in live} == live
    assert 1 < live[1] < live[3]


def test_a_chain_grows_only_while_it_repays_its_cost(tiny):
    head = random_head(tiny)
    assert best_length(tiny.model, head, [2, 3, 4, 5]) == 4
    assert best_length(tiny.model, head, [2, 3, 3.01, 3.02]) == 2
    assert best_length(tiny.model, head, [1, 1, 1, 1]) == 1


def test_sampled_answers_get_greedy_drafts_and_a_lossy_run_no_chains(tiny, trained_head, tmp_path):
    decoder, hot = Decoder(tiny, trained_head, {"kind": "beam", "width": 1}), task(Sampling(50.0))
    results = Evaluator().replay(decoder, hot, tmp_path)
    assert results["chain_tokens_per_step"][3] < 1.2 < 2 < results["tokens_per_step"]
    for other in (Decoder(tiny, trained_head, verifier="typical"), Decoder(tiny, lookup=True)):
        assert Evaluator().live(other, task(Sampling(0.8)))["best_chain_length"] is None


def test_a_head_is_selected_by_its_chain_and_both_commands_report_it(tiny_folder, tmp_path):
    printed = train(tmp_path, tiny_folder, "tree=chain", "tree.depth=3").out
    record = json.loads((tmp_path / "run/head/config.json").read_bytes())["training"]
    assert record["tree"] == {"kind": "beam", "nodes": 4, "width": 1, "depth": 3}
    assert record["tokens_per_step"] == record["chain_tokens_per_step"][2]
    assert f"a chain of {record['best_chain_length']} is" in printed
    results, outcome = evaluate(tmp_path, "tree=chain")
    assert results["tokens_per_step"] == results["chain_tokens_per_step"][3]
    assert f"a chain of {results['best_chain_length']} is" in outcome.out
