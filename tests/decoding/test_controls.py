"""Stop strings, stop tokens, min-p and log-probabilities, under a tree."""

import itertools
from collections import ChainMap

import pytest
import torch

from drafthead import Decoder, InputError
from drafthead.decoding.batch import Request
from drafthead.decoding.sampling import Sampling, truncate
from tests.helpers import DEVICE, STOP, random_prompts, reference_model, with_stops, without_stops

TOKENS = 30


@pytest.fixture(scope="module")
def plain(tiny):
    return Decoder(without_stops(tiny))


@pytest.fixture(scope="module")
def decoder(tiny, trained_head):
    return Decoder(without_stops(tiny), trained_head, {"nodes": 16, "depth": 4})


def streamed(decoder, prompt, **settings):
    stream, pieces = decoder.stream(prompt, **settings), []
    while True:
        try:
            pieces.append(next(stream))
        except StopIteration as end:
            return pieces, end.value


def straddling_stops(decoder):
    """Strings that begin in one step and first end in the middle of a later accepted path."""
    decode = decoder.base.chat.decode
    for prompt in random_prompts(*[4] * 12):
        (whole,) = decoder.generate([prompt], max_new_tokens=TOKENS)
        starts = itertools.accumulate(whole.runs, initial=1)
        for start, run in zip(starts, whole.runs, strict=False):
            before = decode(whole.token_ids[: max(start - 2, 0)])
            stop = decode(whole.token_ids[: start + 1]).removeprefix(before)
            if run > 1 and len(stop) == 3 and whole.text.find(stop) == len(before):
                yield prompt, stop, before, whole.token_ids[: start + 1]


def test_a_stop_string_across_steps_ends_the_text_where_plain_decoding_does(plain, decoder):
    cases = list(itertools.islice(straddling_stops(decoder), 4))
    assert len(cases) == 4
    for prompt, stop, text, ids in cases:
        settings = {"max_new_tokens": TOKENS, "stop": ["never", stop], "seed": 0}
        (want,), (got,) = (d.generate([prompt], trace=True, **settings) for d in (plain, decoder))
        assert (got.text, got.token_ids, got.stop_reason) == (text, ids, "stop_string")
        assert (want.text, want.token_ids) == (text, ids)
        assert (sum(got.runs), len(got.trace)) == (len(ids) - 1, got.steps)
        pieces, result = streamed(decoder, prompt, **settings)
        assert ("".join(pieces), result) == (text, got)


def test_stop_strings_end_each_request_of_a_batch_and_free_its_slot(plain, decoder):
    prompts = random_prompts(4, 9, 2, 6, 5)
    wholes = plain.generate(prompts, max_new_tokens=TOKENS)
    stop = wholes[0].text[3]
    results = decoder.generate(prompts, max_new_tokens=TOKENS, stop=stop, batch_size=2)
    assert [r.text for r in results] == [whole.text.split(stop)[0] for whole in wholes]
    plain.generate(prompts[:1], max_new_tokens=300, stop=stop)
    assert plain.scheduler.latest.batch.text.lengths < 4 + TOKENS  # it did not decode to the limit


def test_a_stream_gives_what_it_held_back_if_no_stop_string_comes(decoder):
    (prompt,) = random_prompts(4)
    (whole,) = decoder.generate([prompt], max_new_tokens=9)
    pieces, result = streamed(decoder, prompt, max_new_tokens=9, stop=whole.text[-2:] + "é")
    assert ("".join(pieces), result.stop_reason) == (whole.text, "max_new_tokens")


@pytest.mark.parametrize("others", [0, 20], ids=["one", "many"])
def test_extra_stop_tokens_and_ignore_eos(tiny, plain, trained_head, others):
    (prompt,), sampled = random_prompts(4), {"max_new_tokens": 20, "temperature": 2, "seed": 0}
    ids = plain.generate([prompt], **sampled)[0].token_ids
    eos, extra = list(dict.fromkeys(ids))[1:3]
    decoder = Decoder(with_stops(tiny, [eos]), trained_head)
    unused = [token for token in range(48) if token not in ids][:others]

    def answer(**settings):
        return decoder.generate([prompt], **sampled, **settings)[0]

    assert answer(stop_token_ids=[*unused, extra]).token_ids == ids[: ids.index(eos) + 1]
    assert answer(ignore_eos=True).token_ids == ids
    stopped = answer(ignore_eos=True, stop_token_ids=[*unused, extra])
    assert (stopped.token_ids, stopped.stop_reason) == (ids[: ids.index(extra) + 1], "stop_token")
    assert stopped.text == tiny.chat.decode(stopped.token_ids[:-1])


def test_a_stop_string_may_name_a_special_token(plain):
    settings = {"max_new_tokens": 60, "temperature": 5.0, "seed": 0}
    results = plain.generate(random_prompts(*[3] * 8), stop="</s>", **settings)
    assert any(r.token_ids[-1] == STOP and r.stop_reason == "stop_token" for r in results)
    assert not any(STOP in r.token_ids[:-1] for r in results)


def test_min_p_keeps_what_transformers_keeps():
    from transformers import MinPLogitsWarper

    logits = 3 * torch.randn(5, 48, device=DEVICE)
    want = MinPLogitsWarper(0.1)(None, logits / 0.7).isfinite()
    assert torch.equal(truncate(logits[None], Sampling(0.7, min_p=0.1))[0].isfinite(), want)


def test_min_p_gives_plain_decodings_tokens_under_a_tree(plain, decoder):
    prompts, settings = random_prompts(4, 7), {"max_new_tokens": 20, "temperature": 1.5, "seed": 3}

    def ids(decoder, **more):
        return [r.token_ids for r in decoder.generate(prompts, **settings | more)]

    assert ids(decoder, min_p=0.3) == ids(plain, min_p=0.3) != ids(plain)
    assert ids(decoder, min_p=1) == ids(plain, temperature=0)


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.8, "top_k": 5, "repetition_penalty": 1.3}]
)
@torch.no_grad()
def test_logprobs_are_those_of_transformers_raw_logits(tiny, decoder, settings):
    prompts, reference = random_prompts(4, 11, 1), reference_model(tiny)
    settings = settings | {"max_new_tokens": 16, "seed": 0, "logprobs": True}
    results = decoder.generate(prompts, batch_size=2, **settings)
    for prompt, result in zip(prompts, results, strict=True):
        ids = torch.tensor([prompt + result.token_ids], device=DEVICE)
        want = reference(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])
        assert result.logprobs == pytest.approx(want[len(prompt) - 1 :, 0].tolist(), abs=1e-4)
    _, result = streamed(decoder, prompts[0], **settings)
    assert result.logprobs == pytest.approx(results[0].logprobs, abs=1e-4)
    assert decoder.generate(prompts, max_new_tokens=2)[0].logprobs is None


def test_each_request_of_a_batch_has_its_own_settings(decoder):
    samplings = [
        Sampling(),
        Sampling(0.7, top_k=4),
        Sampling(1.3, min_p=0.2, repetition_penalty=1.4),
        Sampling(0, top_p=0.1, stop_token_ids=range(20, 26)),
    ]
    requests = [Request(*random_prompts(4), 16, 7, sampling) for sampling in samplings]
    together = ChainMap(*decoder.scheduler.run(requests, 3))
    for index, request in enumerate(requests):
        assert together[index] == ChainMap(*decoder.scheduler.run([request], 1))[0]


@pytest.mark.parametrize(
    "setting",
    [
        {"stop": ""},
        {"stop": [5]},
        {"stop_token_ids": [48]},
        {"stop_token_ids": "7"},
        {"min_p": 2},
        {"ignore_eos": "no"},
        {"logprobs": 5},
    ],
)
def test_a_bad_control_is_refused_by_name(plain, setting):
    with pytest.raises(InputError, match=next(iter(setting))):
        plain.generate("a", **setting)
