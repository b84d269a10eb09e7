"""Random calls against plain decoding."""

import os
import tempfile
from functools import cache
from pathlib import Path

import pytest
import torch

from drafthead import Decoder
from drafthead.decoding.sampling import Sampling
from drafthead.drafters.storage.loading import built_in_kinds
from drafthead.eval.live.benchmark import first_difference
from drafthead.models.loading.pretrained import load_pretrained
from tests.decoding.test_stream import drain
from tests.effort import EFFORT
from tests.helpers import DEVICE, random_head, reference_greedy, with_stops
from tests.models.families import random_module, with_tokenizer

# Without a database hypothesis still keeps caches, by default in the working directory.
os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", f"{Path(tempfile.gettempdir())}/hypothesis")
hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies

CONTEXT = 70
# With so few tokens, a random head's paths are accepted far down.
MODELS = {
    "llama": {"vocab_size": 5},
    "qwen3": {"vocab_size": 48, "head_dim": 8},
    "mistral": {"vocab_size": 7, "sliding_window": 5},
    "gemma2": {"vocab_size": 6, "sliding_window": 8, "head_dim": 8, "tie_word_embeddings": False},
    "gpt2": {"vocab_size": 9, "num_key_value_heads": ..., "tie_word_embeddings": False},
}


def examples(count):
    return hypothesis.settings(
        max_examples=count * EFFORT,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[hypothesis.HealthCheck.too_slow],
    )


@pytest.fixture(scope="module")
def load(tiny_folder, tmp_path_factory):
    @cache
    def load(family):
        torch.manual_seed(0)
        module = random_module(family, max_position_embeddings=CONTEXT, **MODELS[family])
        folder = with_tokenizer(tmp_path_factory.mktemp(family) / "model", tiny_folder)
        module.save_pretrained(folder)
        return load_pretrained(folder, "float32", DEVICE), module

    return load


@st.composite
def calls(draw):
    """A family, its stop tokens, prompts, and the settings that greedy decoding takes."""
    family = draw(st.sampled_from(list(MODELS)))
    token = st.integers(0, MODELS[family]["vocab_size"] - 1)
    lengths = st.integers(1, 12) | st.integers(1, CONTEXT - 1) | st.integers(62, CONTEXT - 1)
    prompts = [
        (draw(st.lists(token, min_size=1, max_size=12)) * CONTEXT)[:length]
        for length in draw(st.lists(lengths, min_size=1, max_size=5))
    ]
    settings = {
        "max_new_tokens": draw(st.sampled_from([16, 9, 24, 12, 0, 1, 2, 3])),
        "repetition_penalty": draw(st.sampled_from([1.0, 1.0, 0.6, 1.4])),
    }
    stops = draw(st.just([]) | st.lists(token, max_size=2, unique=True))
    return family, stops, prompts, settings


@st.composite
def drafting(draw):
    """A drafter's kind and options, a tree, and whether lookup is on."""
    kind = draw(st.sampled_from([*sorted(built_in_kinds()), None]))
    options = {"draft_vocab_size": draw(st.sampled_from([None, None, 1, 3]))}
    shape = {"width": draw(st.integers(1, 7)), "depth": draw(st.integers(1, 10))}
    nodes = {"nodes": draw(st.integers(1, 90))}
    tree = draw(st.sampled_from([shape | nodes, nodes, {"kind": "beam"} | shape, None]))
    return kind, options, tree, "kind" not in (tree or {}) and draw(st.booleans())


samplings = st.just({}) | st.fixed_dictionaries(
    {"temperature": st.sampled_from([0.7, 1, 1e-5, 0.05, 3.0])},
    optional={"top_k": st.integers(0, 60), "top_p": st.floats(0.01, 1)},
)


def assert_equal_but_for_a_tie(model, prompt, ours, theirs, sampling, seed=0):
    """Even in fp32, two orders of summing may choose differently where logits tie to 1e-5."""
    shared = min(len(ours), len(theirs))
    if ours[:shared] == theirs[:shared]:
        assert ours == theirs
    else:
        assert first_difference(model, prompt, ours, theirs, sampling, seed).logit_margin < 1e-5


@examples(40)
@hypothesis.given(calls(), drafting(), samplings, st.integers(1, 6), st.integers(0, 2**62))
def test_any_head_tree_and_batch_give_plain_decodings_output(
    load, call, drafts, sampling, batch_size, seed
):
    (family, stops, prompts, settings), (kind, options, tree, lookup) = call, drafts
    base, settings = with_stops(load(family)[0], stops), settings | sampling
    torch.manual_seed(seed)
    decoder = Decoder(base, kind and random_head(base, kind, **options), tree, lookup=lookup)
    results = decoder.generate(prompts, batch_size=batch_size, seed=seed, **settings)
    expected = Decoder(base).generate(prompts, batch_size=1, seed=seed, **settings)
    streamed = drain(decoder.stream(prompts[0], seed=seed, **settings))
    rule = Sampling(repetition_penalty=settings["repetition_penalty"], **sampling)
    for prompt, ours, plain in zip(
        [*prompts, prompts[0]], [*results, streamed[1]], [*expected, expected[0]], strict=True
    ):
        ids = ours.token_ids
        assert_equal_but_for_a_tie(base.model, prompt, ids, plain.token_ids, rule, ours.seed)
        assert sum(ours.runs) == max(len(ids) - 1, 0)
        assert not set(ids[:-1]) & set(stops)
        assert {
            "stop_token": bool(set(ids[-1:]) & set(stops)),
            "max_new_tokens": len(ids) == settings["max_new_tokens"],
            "context_length": len(prompt) + len(ids) == CONTEXT,
        }[ours.stop_reason]
    assert "".join(streamed[0]) == streamed[1].text
    hypothesis.event(f"longest run {max(max(r.runs, default=0) for r in results):2}")


@examples(20)
@hypothesis.given(calls(), st.integers(1, 6))
def test_plain_decoding_gives_transformers_output(load, call, batch_size):
    family, stops, prompts, settings = call
    base, module = load(family)
    results = Decoder(with_stops(base, stops)).generate(prompts, batch_size=batch_size, **settings)
    penalty = {"repetition_penalty": settings["repetition_penalty"]}
    for prompt, result in zip(prompts, results, strict=True):
        room = min(settings["max_new_tokens"], CONTEXT - len(prompt))
        ends = {"eos_token_id": stops or None}
        theirs = reference_greedy(module, prompt, room, **ends, **penalty) if room else []
        assert_equal_but_for_a_tie(
            base.model, prompt, result.token_ids, theirs, Sampling(**penalty)
        )
