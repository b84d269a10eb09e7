import pytest

from drafthead import Decoder
from drafthead.data.corpus import Corpus
from drafthead.eval import replay as replay_module
from drafthead.eval.replay import replay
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


def test_replay_is_exact_with_a_draft_vocabulary_and_in_small_pieces(tiny, monkeypatch):
    monkeypatch.setattr(replay_module, "LOGITS_AT_ONCE", {"cpu": 2000, "cuda": 2000})
    head = random_head(tiny, draft_vocab_size=16)
    assert_replay_equals_decoding(Decoder(tiny, head, {"nodes": 16}))
