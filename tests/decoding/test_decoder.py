import itertools

import numpy as np
import pytest
import torch

from drafthead import Decoder, InputError
from drafthead.decoding.batch import Request
from drafthead.kernels import ops
from drafthead.models.loading.pretrained import load_pretrained
from tests.helpers import (
    DEVICE,
    STOP,
    chat_of,
    random_head,
    random_prompts,
    reference_greedy,
    reference_model,
    save_tiny_model,
    with_stops,
    without_stops,
)

BEST_FIRST = {"kind": "best_first", "nodes": 16}
LARGE = {"kind": "best_first", "nodes": 64}
BEAM = {"kind": "beam", "width": 4, "depth": 3}
each_tree = pytest.mark.parametrize("tree", [BEST_FIRST, BEAM], ids=["best first", "beam"])


@pytest.fixture(scope="module")
def reference(tiny):
    return reference_model(tiny)


@pytest.fixture(scope="module")
def decoder(tiny, trained_head):
    return Decoder(tiny, trained_head, BEST_FIRST)


@pytest.fixture(scope="module")
def plain(tiny):
    return Decoder(tiny)


def ids(results):
    return [result.token_ids for result in results]


def tokens_per_step(results):
    return sum(len(r.token_ids) - 1 for r in results) / sum(r.steps for r in results)


def test_plain_decoding_equals_transformers_at_one_token_per_step(plain, reference):
    prompts = random_prompts(1, 5, 20)
    results = plain.generate(prompts, max_new_tokens=32)
    assert ids(results) == [reference_greedy(reference, prompt, 32) for prompt in prompts]
    assert [result.tokens_per_step for result in results] == [1, 1, 1]


@each_tree
@pytest.mark.parametrize("options", [{}, {"rnn": False, "draft_vocab_size": 16}])
def test_a_random_head_gives_transformers_greedy_output(tiny, reference, tree, options):
    prompts = random_prompts(1, 5, 20)
    results = Decoder(tiny, random_head(tiny, **options), tree).generate(prompts, max_new_tokens=32)
    assert ids(results) == [reference_greedy(reference, prompt, 32) for prompt in prompts]


@each_tree
def test_a_trained_head_gives_the_same_output_in_fewer_steps(tiny, trained_head, reference, tree):
    prompts = random_prompts(1, 4, 4, 5, 20)
    results = Decoder(tiny, trained_head, tree).generate(prompts, max_new_tokens=40)
    assert ids(results) == [reference_greedy(reference, prompt, 40) for prompt in prompts]
    assert tokens_per_step(results) > 1.15
    assert max(run for result in results for run in result.runs) >= 4
    assert all(sum(result.runs) == len(result.token_ids) - 1 for result in results)


def test_the_real_model_gives_transformers_greedy_output(real):
    head = random_head(real, draft_vocab_size=256)
    (prompt,) = real.chat.encode_prompts([chat_of("Name three colours.")])
    expected = reference_greedy(reference_model(real), prompt, 8)
    for tree in (BEST_FIRST, BEAM):
        result = Decoder(real, head, tree).generate("Name three colours.", max_new_tokens=8)
        assert result.token_ids == expected


@each_tree
@pytest.mark.parametrize(
    "limits", [{}, {"top_k": 5}, {"top_p": 0.7}, {"top_k": 9, "top_p": 0.9}], ids=str
)
def test_sampling_with_a_seed_equals_plain_sampling(tiny, trained_head, plain, tree, limits):
    prompts = random_prompts(1, 5, 20)
    settings = {"max_new_tokens": 24, "temperature": 0.7, "seed": 3, **limits}
    results = Decoder(tiny, trained_head, tree).generate(prompts, **settings)
    assert ids(results) == ids(plain.generate(prompts, **settings))
    assert ids(results) != ids(plain.generate(prompts, max_new_tokens=24))
    assert tokens_per_step(results) > 1


@pytest.mark.parametrize("batch_size", [1, 2, 16])
def test_a_sample_depends_on_its_seed_and_not_on_its_place_in_a_batch(decoder, plain, batch_size):
    prompts, seeds = random_prompts(3, 9, 1, 30, 6), [5, 2**63 - 1, 0, 5, 77]
    settings = {"max_new_tokens": 16, "temperature": 1.0, "top_k": 20, "top_p": 0.95}
    expected = ids(plain.generate(prompts, seed=seeds, **settings))
    results = decoder.generate(prompts[::-1], seed=seeds[::-1], batch_size=batch_size, **settings)
    assert ids(results)[::-1] == expected


def test_an_integer_seed_counts_up_and_fresh_seeds_are_recorded(decoder):
    prompts, settings = [[5, 6]] * 3, {"max_new_tokens": 16, "temperature": 1.0}
    counted = decoder.generate(prompts, seed=7, **settings)
    assert counted == decoder.generate(prompts, seed=[7, 8, 9], **settings)
    assert len({tuple(result.token_ids) for result in counted}) == 3
    fresh, again = (decoder.generate(prompts, **settings) for _ in range(2))
    assert len({result.seed for result in fresh + again}) == 6
    assert decoder.generate(prompts, seed=[result.seed for result in fresh], **settings) == fresh


def test_a_stop_token_inside_an_accepted_path_ends_the_answer(tiny, trained_head):
    prompts = random_prompts(*[4] * 16)
    endless = Decoder(without_stops(tiny), trained_head, BEST_FIRST)
    cases = [
        (prompt, result.token_ids[: place + 1])
        for prompt, result in zip(
            prompts, endless.generate(prompts, max_new_tokens=24), strict=True
        )
        for place in set(range(1, 24)) - set(itertools.accumulate(result.runs))
        if result.token_ids[place] not in result.token_ids[:place]
    ]
    assert len(cases) >= 4
    for prompt, expected in cases[:4]:
        stopping = Decoder(with_stops(tiny, expected[-1:]), trained_head, BEST_FIRST)
        (result,) = stopping.generate([prompt], max_new_tokens=24)
        assert (result.token_ids, result.stop_reason) == (expected, "stop_token")
        assert result.text == tiny.chat.decode(expected[:-1])


def test_either_of_two_stop_ids_ends_an_answer(trained_head, plain, tmp_path):
    prompts = random_prompts(*[4] * 8)
    firsts = [result.token_ids[0] for result in plain.generate(prompts, max_new_tokens=1)]
    stops = sorted(set(firsts))[:2]
    save_tiny_model(tmp_path, generation={"eos_token_id": stops})
    decoder = Decoder.from_pretrained(
        tmp_path, head=trained_head, dtype="float32", device=DEVICE, tree=BEST_FIRST
    )
    results, reference = decoder.generate(prompts, max_new_tokens=24), reference_model(decoder.base)
    assert ids(results) == [reference_greedy(reference, prompt, 24) for prompt in prompts]
    assert {r.token_ids[-1] for r in results if r.stop_reason == "stop_token"} == set(stops)


@pytest.mark.parametrize(("tokens", "steps"), [(0, 0), (1, 0), (2, 1)])
def test_the_smallest_budgets_are_met_exactly(decoder, reference, tokens, steps):
    (result,) = decoder.generate([[5, 6, 7]], max_new_tokens=tokens)
    assert result.token_ids == reference_greedy(reference, [5, 6, 7], 3)[:tokens]
    assert (len(result.token_ids), result.steps, result.tokens_per_step) == (tokens, steps, 1)
    assert result.stop_reason == "max_new_tokens"


@pytest.mark.parametrize("room", [1, 3])
def test_an_answer_fills_the_context_and_says_so(tiny, trained_head, reference, room):
    (prompt,) = random_prompts(tiny.model.context_length - room)
    decoder = Decoder(without_stops(tiny), trained_head, LARGE)
    (result,) = decoder.generate([prompt], max_new_tokens=50)
    assert result.token_ids == reference_greedy(reference, prompt, room, eos_token_id=None)
    assert (len(result.token_ids), result.stop_reason) == (room, "context_length")


def test_an_earlier_call_leaves_no_trace(decoder):
    a, b = random_prompts(6, 7)
    first, other, again = (decoder.generate([p], max_new_tokens=20, seed=0) for p in (a, b, a))
    assert first == again
    assert ids(first) != ids(other)


def test_an_interrupted_run_leaves_no_trace(tiny, trained_head):
    decoder = Decoder(without_stops(tiny), trained_head, BEST_FIRST)
    prompts, others = random_prompts(6, 7), random_prompts(7, 6)
    expected = decoder.generate(prompts, max_new_tokens=20, seed=0)

    def interrupt(index, tokens):
        raise KeyboardInterrupt

    requests = [Request(prompt, 20) for prompt in others]
    with pytest.raises(KeyboardInterrupt):
        list(decoder.scheduler.run(requests, 2, on_tokens=interrupt))
    assert decoder.generate(prompts, max_new_tokens=20, seed=0) == expected


@pytest.mark.parametrize("batch_size", [2, 16], ids=["rows refilled", "all at once"])
def test_each_row_of_a_ragged_batch_is_as_if_alone(decoder, reference, batch_size):
    prompts = [*random_prompts(1, 7, 300, 2, 40), [5, STOP, STOP], [0, 0]]
    results = decoder.generate(prompts, max_new_tokens=20, batch_size=batch_size)
    assert ids(results) == [reference_greedy(reference, prompt, 20) for prompt in prompts]
    alone = decoder.generate(prompts, max_new_tokens=20, batch_size=1)
    assert [result.runs for result in results] == [result.runs for result in alone]


@pytest.mark.parametrize("penalty", [0.7, 1.3])
def test_a_repetition_penalty_equals_transformers(decoder, reference, penalty):
    prompts = random_prompts(1, 4, 4, 20)
    results = decoder.generate(prompts, max_new_tokens=32, repetition_penalty=penalty)
    expected = [reference_greedy(reference, p, 32, repetition_penalty=penalty) for p in prompts]
    assert ids(results) == expected
    assert ids(results) != ids(decoder.generate(prompts, max_new_tokens=32))
    assert tokens_per_step(results) > 1


def test_the_models_own_penalty_applies_unless_the_caller_sets_one(trained_head, plain, tmp_path):
    save_tiny_model(tmp_path, generation={"repetition_penalty": 1.3})
    base, prompts = load_pretrained(tmp_path, "float32", DEVICE), random_prompts(4, 20)
    decoder, reference = Decoder(base, trained_head, BEST_FIRST), reference_model(base)
    own = ids(decoder.generate(prompts, max_new_tokens=24))
    none = ids(decoder.generate(prompts, max_new_tokens=24, repetition_penalty=1.0))
    assert own == [reference_greedy(reference, prompt, 24) for prompt in prompts]
    assert own != none == ids(plain.generate(prompts, max_new_tokens=24))


@pytest.mark.parametrize("tied", [False, True])
def test_tokens_that_the_tokenizer_lacks_decode_as_in_plain_decoding(tmp_path, tied):
    base = load_pretrained(save_tiny_model(tmp_path, tie_word_embeddings=tied), "float32", DEVICE)
    prompts = [[45], [46, 47], [7, 47]]
    settings = {"max_new_tokens": 40, "temperature": 1.0, "seed": 0}
    results = Decoder(base, random_head(base), BEST_FIRST).generate(prompts, **settings)
    expected = Decoder(base).generate(prompts, **settings)
    assert [(r.token_ids, r.text) for r in results] == [(r.token_ids, r.text) for r in expected]
    assert max(map(max, ids(results))) >= len(base.chat.tokenizer)


def test_every_form_of_a_prompt_gives_the_same_answer(tiny, decoder):
    (encoded,) = tiny.chat.encode_prompts([chat_of("hello")])
    forms = ["hello", chat_of("hello"), encoded, torch.tensor(encoded), np.array(encoded)]
    lone = decoder.generate("hello", max_new_tokens=8, seed=0)
    assert decoder.generate(forms, max_new_tokens=8, seed=[0] * 5) == [lone] * 5
    assert decoder.generate([]) == []


@pytest.mark.parametrize(
    ("prompts", "message"),
    [
        ([[]], "Prompt 1 is empty"),
        (["fine", [48]], "Prompt 2 has a token id outside 0 to 47"),
        ([[-1]], "token id outside"),
        ([[5] * 384], "384 tokens.*context of 384"),
        ([5, 6], "a lone list of ids goes inside a list"),
        ([[{"role": "user"}]], 'Prompt 1 is not a chat.*no "content"'),
        ([b"\x05"], "Prompt 1 is bytes"),
        ([[1.5]], "must be a string"),
        ([None], "must be a string"),
        (None, "(?i)prompt"),
        ({"role": "user", "content": "hello"}, "(?i)prompt"),
    ],
)
def test_a_bad_prompt_is_refused_by_name(plain, prompts, message):
    with pytest.raises(InputError, match=message):
        plain.generate(prompts, max_new_tokens=2)


@pytest.mark.parametrize(
    ("given", "same"),
    [
        ({"temperature": 1e39, "top_k": 1}, {}),
        ({"temperature": 1.0, "top_k": -1}, {"temperature": 1.0}),
    ],
)
def test_settings_at_their_extremes(plain, given, same):
    prompts, rest = random_prompts(5), {"max_new_tokens": 8, "seed": 0}
    assert plain.generate(prompts, **given, **rest) == plain.generate(prompts, **same, **rest)


def test_a_lone_list_of_messages_gives_a_lone_result(plain):
    chat, settings = chat_of("hello"), {"max_new_tokens": 4, "seed": 0}
    assert [plain.generate(chat, **settings)] == plain.generate([chat], **settings)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", -1),
        ("batch_size", 0),
        ("temperature", -0.5),
        ("temperature", float("nan")),
        ("top_k", 2.5),
        ("top_p", 0),
        ("top_p", 1.5),
        ("repetition_penalty", 0),
        ("seed", -1),
        ("seed", [1, 2]),
    ],
)
def test_a_bad_setting_is_refused_by_name(plain, name, value):
    with pytest.raises(InputError, match=name):
        plain.generate(["hello"], **{name: value})


def test_the_callers_head_keeps_its_precision(tiny_folder, trained_head):
    Decoder.from_pretrained(tiny_folder, head=trained_head, dtype="bfloat16", device=DEVICE)
    assert {weight.dtype for weight in trained_head.parameters()} == {torch.float32}


def test_the_whole_decoder_on_triton_equals_the_twins(tiny, trained_head):
    pytest.importorskip("triton")
    results = {}
    for backend in ("triton", "twins"):
        with ops.using(backend):
            decoder = Decoder(without_stops(tiny), trained_head, {"nodes": 6})
            results[backend] = decoder.generate(
                [[5, 6, 7]], max_new_tokens=7, temperature=0.3, seed=0
            )
    assert results["triton"] == results["twins"]
    assert tokens_per_step(results["triton"]) > 1


def test_the_callers_inference_mode_and_autocast_leave_no_trace(tiny, trained_head):
    decoder, prompts = Decoder(tiny, trained_head), random_prompts(5)
    with torch.inference_mode(), torch.autocast(DEVICE.type, torch.bfloat16):
        inside = decoder.generate(prompts, max_new_tokens=12, seed=0)
    assert decoder.generate(prompts, max_new_tokens=12, seed=0) == inside
