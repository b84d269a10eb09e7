from unittest.mock import Mock

import pytest

from drafthead import Decoder
from drafthead.data.corpus import Corpus
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.trees import BestFirst
from drafthead.eval.replay import pruning
from drafthead.eval.replay import replayer as replay_module
from drafthead.eval.replay.replayer import LIMITS, Limits, Replayer, replay
from tests.helpers import random_head, random_prompts


def assert_replay_equals_decoding(decoder):
    prompts = random_prompts(1, 4, 4, 4, 9, 20, 150, 300)
    results = decoder.generate(prompts, max_new_tokens=30)
    live = [(p, r) for p, r in zip(prompts, results, strict=True) if len(r.token_ids) > 1]
    corpus = Corpus.of((prompt, result.token_ids) for prompt, result in live)
    runs = replay(decoder.base.model, decoder.head, decoder.tree, corpus)
    assert runs == [result.runs for _, result in live]
    assert max(map(max, runs)) > 1


@pytest.mark.parametrize("tree", [{"nodes": 16}, {"kind": "beam", "width": 4, "depth": 3}], ids=str)
def test_replay_gives_exactly_the_live_decoders_runs(tiny, trained_head, tree):
    assert_replay_equals_decoding(Decoder(tiny, trained_head, tree))


@pytest.mark.parametrize("limits", [Limits(300, 2000, False), Limits(300, 40_000, True)], ids=str)
def test_replay_is_exact_with_a_draft_vocabulary_and_in_small_chunks(tiny, monkeypatch, limits):
    monkeypatch.setattr(replay_module, "LIMITS", {"cpu": limits, "cuda": limits})
    head = random_head(tiny, draft_vocab_size=16)
    assert_replay_equals_decoding(Decoder(tiny, head, {"nodes": 16}))


@pytest.mark.parametrize(
    ("sampling", "lookup", "with_head"),
    [
        (Sampling(0.8), False, True),
        (Sampling(1.5, top_k=9, top_p=0.9, repetition_penalty=1.2), True, True),
        (Sampling(0.3), True, False),
    ],
    ids=["sampled", "truncated", "lookup alone"],
)
def test_replay_is_exact_when_sampling(tiny, trained_head, sampling, lookup, with_head):
    decoder = Decoder(tiny, trained_head if with_head else None, {"nodes": 16}, lookup=lookup)
    prompts, seeds = random_prompts(1, 4, 4, 20, 150), [0, 7, 7, 2**63 - 1, 123456789012]
    results = decoder.generate(prompts, max_new_tokens=24, seed=seeds, **vars(sampling))
    corpus = Corpus.of(zip(prompts, (result.token_ids for result in results), strict=True))
    runs = Replayer(tiny.model, corpus, sampling, seeds).runs(decoder.head, decoder.tree)
    assert list(runs.values()) == [result.runs for result in results]
    assert max(run for answer in runs.values() for run in answer) > 1


def test_the_base_model_reads_the_text_once_for_all_trees(tiny, trained_head, monkeypatch):
    replayer = Replayer(tiny.model, Corpus.of([([5, 6], [7, 8, 9, 10]), ([5], [7])]))
    monkeypatch.setattr(tiny.model, "forward", forward := Mock(wraps=tiny.model.forward))
    for nodes in (16, 1, 8):
        decoder = Decoder(tiny, trained_head, {"nodes": nodes})
        assert [sum(runs) for runs in replayer.runs(decoder.head, decoder.tree).values()] == [3, 0]
    assert sum(call.args[0].numel() for call in forward.call_args_list) == 8


def test_at_a_gpus_pace_a_step_and_all_calls_have_one_shape(tiny, trained_head, monkeypatch):
    decoder = Decoder(tiny, trained_head, {"nodes": 16})
    prompts = random_prompts(4, 9, 20)
    results = decoder.generate(prompts, max_new_tokens=30, trace=True)
    monkeypatch.setattr(replay_module, "reorder", reorder := Mock(wraps=replay_module.reorder))
    corpus = Corpus.of(zip(prompts, (result.token_ids for result in results), strict=True))
    replayer, last = Replayer(tiny.model, corpus, limits=Limits(4096, 20_000, True)), results[2]
    assert list(replayer.runs(decoder.head, decoder.tree).values()) == [r.runs for r in results]
    tree, path = replayer.step(decoder.head, decoder.tree, 2, last.runs[0])
    assert (tree.tokens.tolist(), path[1:]) == ([last.trace[1].tokens], last.trace[1].accepted)
    assert reorder.call_count > 2
    assert len({call.args[1].shape for call in reorder.call_args_list}) == 1


@pytest.mark.parametrize("kind", ["trained", "eagle3", "redrafter_attn", "medusa"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(1.0)], ids=["greedy", "sampled"])
def test_pruning_changes_no_step_and_asks_the_head_for_less(
    tiny, trained_head, monkeypatch, kind, sampling
):
    head = trained_head if kind == "trained" else random_head(tiny, kind, draft_vocab_size=40)
    prompts, seeds, head = random_prompts(*[4] * 8), range(8), head.for_decoding(tiny.model)
    results = Decoder(tiny).generate(prompts, max_new_tokens=12, seed=0, **vars(sampling))
    corpus = Corpus.of(zip(prompts, (result.token_ids for result in results), strict=True))
    monkeypatch.setattr(head, "step", step := Mock(wraps=head.step))

    def replayed(tree, narrow):
        step.reset_mock()
        monkeypatch.setattr(pruning, "applies", lambda tree, _: tree.width > narrow)
        runs = Replayer(tiny.model, corpus, sampling, seeds, limits=LIMITS["cpu"]).runs(head, tree)
        return runs, sum(call.args[1].shape[1] for call in step.call_args_list)

    for tree in (BestFirst(4, 9, 4), BestFirst(200, 3, 3), BestFirst(40, 24, 3)):
        (pruned, few), (whole, many) = replayed(tree, 0), replayed(tree, 64)
        assert pruned == whole
    assert max(run for runs in whole.values() for run in runs) > 1
    assert few < many
