import json
import shutil
from unittest.mock import Mock

import pytest
import torch

import drafthead
from drafthead import Decoder, InputError, load_head
from drafthead.data.corpus import Corpus
from drafthead.decoding.sampling import Sampling
from drafthead.drafters import language_model
from drafthead.eval.live.diagnostics import overlaps
from drafthead.eval.replay.replayer import LIMITS, Replayer
from drafthead.export.writing import check_holds
from drafthead.kernels import ops
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import (
    DEVICE,
    editing_config,
    editing_tensors,
    random_prompts,
    reference_model,
    save_tiny_model,
    without_stops,
)
from tests.models.families import save_jais
from tests.models.hf.test_quantized import save_quantized

TREE = {"nodes": 24, "width": 5, "depth": 4}
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


@pytest.fixture(scope="module", params=["llama", "sliding window", "fewer tokens", "more tokens"])
def small(request, tmp_path_factory):
    vocab = {"fewer tokens": 45, "more tokens": 64}.get(request.param, 48)
    folder = save_tiny_model(tmp_path_factory.mktemp("small"), 1, vocab_size=vocab, **SIZES)
    if request.param == "sliding window":
        with editing_config(folder) as config:
            config.update(model_type="mistral", sliding_window=3)
    return folder


def test_each_node_has_the_probability_that_transformers_gives_it(tiny, small):
    decoder, (prompt,) = Decoder(without_stops(tiny), load_head(small), TREE), random_prompts(6)
    (result,) = decoder.generate([prompt], max_new_tokens=6, trace=True)
    reference, text = reference_model(load_pretrained(small, "float32", DEVICE)), list(prompt)
    vocab, done = decoder.head.vocab_size, 0
    for step, run in zip(result.trace, result.runs, strict=True):
        paths = [text + result.token_ids[: done + 1]]
        for token, parent in zip(step.tokens[1:], step.parents[1:], strict=True):
            paths.append([*paths[parent], token])
        for node, parent in list(enumerate(step.parents))[1:]:
            known = [token * (token < vocab) for token in paths[parent]]
            logits = reference(torch.tensor([known], device=reference.device)).logits[0, -1, :vocab]
            want = logits.softmax(-1)[step.tokens[node]].item()
            assert step.draft_probs[node] == pytest.approx(want, abs=1e-4)
        done += run
    assert max(map(len, paths)) > len(paths[0]) + 1


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_the_output_is_plain_decodings_and_replay_takes_the_same_steps(tiny, small, temperature):
    base, prompts = without_stops(tiny), random_prompts(3, 11, 7)
    settings = {"max_new_tokens": 14, "temperature": temperature, "seed": 0, "batch_size": 2}
    decoder = Decoder(base, load_head(small), TREE)
    results = decoder.generate(prompts, **settings)
    answers = [result.token_ids for result in results]
    assert answers == [r.token_ids for r in Decoder(base).generate(prompts, **settings)]
    corpus, sampling = Corpus.of(zip(prompts, answers, strict=True)), Sampling(temperature)
    for limits in LIMITS.values():
        replayer = Replayer(base.model, corpus, sampling, range(3), limits=limits)
        runs = replayer.runs(decoder.head, decoder.tree)
        assert list(runs.values()) == [result.runs for result in results]
    shares = overlaps(base.model, decoder.head, prompts[0], answers[0], Sampling(1.0))
    assert ((shares > 0) & (shares < 1)).all()


def test_a_model_that_drafts_for_itself_is_always_accepted(tiny, tiny_folder, monkeypatch):
    base, chain = without_stops(tiny), {"kind": "beam", "width": 1, "depth": 12}
    monkeypatch.setattr(base.model, "prefill_chunk", 4)
    decoder, (prompt,) = Decoder(base, load_head(tiny_folder), chain), random_prompts(10)
    for _ in range(2):  # the second turn starts from the first one's caches
        (result,) = decoder.generate([prompt], max_new_tokens=27)
        assert result.runs == [13, 13]
        prompt = [*prompt, *result.token_ids[:20], 5, 6]


def test_the_widest_search_fits_after_the_longest_text(tiny, tiny_folder):
    """Its cache has as many slots as the base model's, so attention needs no more KV splits."""
    tree, prompts = {"nodes": 24, "width": 20, "depth": 4}, random_prompts(23)
    decoder = Decoder(without_stops(tiny), load_head(tiny_folder), tree)
    assert (
        len({cache.data.shape for cache in decoder.scheduler.runner.new_batch(1, 64).caches}) == 1
    )
    tight, roomy = (decoder.generate(prompts, max_new_tokens=n, trace=True)[0] for n in (9, 99))
    steps = zip(tight.trace, roomy.trace, strict=False)
    assert all(a.draft_probs == pytest.approx(b.draft_probs, abs=1e-4) for a, b in steps)


def test_evaluation_checks_and_counts_one_once(tiny, tiny_folder, tmp_path, monkeypatch):
    reads = [Mock(wraps=getattr(language_model, name)) for name in ("load_chat", "find_model")]
    for name, read in zip(("load_chat", "find_model"), reads, strict=True):
        monkeypatch.setattr(language_model, name, read)
    settings = {"model": {"name": str(tiny_folder)}, "head": str(tiny_folder), "max_new_tokens": 6}
    drafthead.evaluate(**settings, bench={"limit": 1}, output_dir=str(tmp_path))
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["head_parameters"] == reference_model(tiny).num_parameters()
    assert [read.call_count for read in reads] == [1, 1]


def test_a_tied_matrix_counts_once_and_scales_do_not_count(tiny, tmp_path):
    tied = save_tiny_model(tmp_path / "tied", tie_word_embeddings=True)
    wanted = reference_model(load_pretrained(tied, "float32", DEVICE)).num_parameters()
    with editing_tensors(tied) as tensors:  # as Qwen3-0.6B stores it
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    assert load_head(tied).count_parameters() == wanted

    rounded = save_quantized(quantized := save_tiny_model(tmp_path / "fp8"), "llama")
    assert load_head(quantized).count_parameters() == rounded.num_parameters()
    decoder, prompts = Decoder(tiny, load_head(quantized), TREE), random_prompts(4)
    drafted, plain = (d.generate(prompts, max_new_tokens=6)[0] for d in (decoder, Decoder(tiny)))
    assert drafted.token_ids == plain.token_ids


def test_a_lora_a_model_object_and_an_eagle_2_head_are_refused(tiny, tiny_folder, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="not a head but a LoRA"):
        load_head(tmp_path)
    shutil.copy(tiny_folder / "config.json", tmp_path)  # a Llama's, with no tokenizer beside it
    with pytest.raises(InputError, match="is not a head in a layout"):
        load_head(tmp_path)
    with pytest.raises(InputError, match=r"not LlamaForCausalLM\.$"):
        Decoder(tiny, reference_model(tiny))


def test_a_family_without_plain_attention_is_refused(tiny, tmp_path):
    save_jais(save_tiny_model(tmp_path), (1, 1, 1), architectures=["JAISLMHeadModel"])
    with pytest.raises(InputError, match="cannot draft: only a native family"):
        Decoder(tiny, load_head(tmp_path))


def test_another_vocabulary_is_refused(tiny, tiny_folder, tmp_path):
    path = shutil.copytree(tiny_folder, tmp_path / "other") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    path.write_text(json.dumps(tokenizer))
    with pytest.raises(InputError, match=r"vocabulary differs: its token \d is not '[ab]'"):
        Decoder(tiny, load_head(path.parent))


def test_it_is_neither_saved_exported_nor_fine_tuned(tiny_folder, tmp_path):
    with pytest.raises(InputError, match="names a language model"):
        check_holds("speculators", load_head(tiny_folder))
    with pytest.raises(InputError, match="is a language model"):
        load_head(tiny_folder).save_pretrained(tmp_path / "head")
    with pytest.raises(InputError, match="init_head must be a head"):
        drafthead.train(init_head=str(tiny_folder), output_dir=str(tmp_path / "run"))


def test_the_kernels_draft_as_the_twins_do(tiny, tmp_path):
    """Also past the end of the smaller model's own context."""
    sizes = SIZES | {"num_hidden_layers": 1, "max_position_embeddings": 4}
    head, prompts, trees = load_head(save_tiny_model(tmp_path, **sizes)), random_prompts(5), []
    for backend in ("triton", "twins"):
        with ops.using(backend):
            decoder = Decoder(without_stops(tiny), head, {"nodes": 7, "width": 2, "depth": 3})
            (result,) = decoder.generate(prompts, max_new_tokens=2, trace=True)
        trees.append((result.trace[0].tokens, result.trace[0].parents))
    assert trees[0] == trees[1]
