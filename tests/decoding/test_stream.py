import itertools
import threading

import pytest
import torch

from drafthead import Decoder, InputError
from tests.helpers import chat_of, random_prompts, with_stops, without_stops

TREE = {"nodes": 16}


@pytest.fixture(scope="module")
def decoder(tiny, trained_head):
    return Decoder(without_stops(tiny), trained_head, TREE)


def drain(stream):
    pieces = []
    try:
        while True:
            pieces.append(next(stream))
    except StopIteration as end:
        return pieces, end.value


@pytest.mark.parametrize("tokens", [0, 1, 2, 40])
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.8, "top_k": 9}], ids=["greedy", "hot"])
def test_a_stream_gives_what_generate_gives(decoder, tokens, sampling):
    (prompt,), settings = random_prompts(5), {"max_new_tokens": tokens, "seed": 3, **sampling}
    pieces, result = drain(decoder.stream(prompt, **settings))
    assert [result] == decoder.generate([prompt], **settings)
    assert "".join(pieces) == result.text
    assert all(pieces)
    assert result.steps // 2 <= len(pieces) <= result.steps + 1  # special tokens have no text


@pytest.mark.parametrize("prompt", ["why?", chat_of("why?", "so.", "and?")])
@pytest.mark.parametrize("lookup", [False, True])
def test_a_stream_needs_no_head(tiny, prompt, lookup):
    decoder = Decoder(tiny, lookup=lookup)
    _, result = drain(decoder.stream(prompt, max_new_tokens=20, seed=0))
    assert [result] == decoder.generate([prompt], max_new_tokens=20, seed=0)


def test_a_stream_ends_at_a_stop_token_and_at_the_context_limit(tiny, trained_head, decoder):
    short, long = random_prompts(5, 381)
    stop = decoder.generate([short], max_new_tokens=12)[0].token_ids[-1]
    stopping = Decoder(with_stops(tiny, [stop]), trained_head, TREE)
    for own, prompt, reason in ((stopping, short, "stop_token"), (decoder, long, "context_length")):
        pieces, result = drain(own.stream(prompt, seed=0))
        assert [result] == own.generate([prompt], seed=0)
        assert ("".join(pieces), result.stop_reason) == (result.text, reason)


@pytest.mark.parametrize("how", ["paused", "closed", "dropped", "interrupted"])
def test_an_interrupted_stream_leaves_no_trace(decoder, how):
    prompt, other = random_prompts(6, 7)
    expected = decoder.generate([prompt], max_new_tokens=20, seed=0)
    stream = decoder.stream(other, max_new_tokens=20)
    next(stream), next(stream)
    if how == "closed":
        stream.close()
    elif how == "dropped":
        del stream
    elif how == "interrupted":
        with pytest.raises(KeyboardInterrupt):
            stream.throw(KeyboardInterrupt)
    results = []
    call = threading.Thread(  # so that a lock left held fails the test, and does not hang it
        target=lambda: results.extend(decoder.generate([prompt], max_new_tokens=20, seed=0)),
        daemon=True,
    )
    call.start()
    call.join(120)
    assert results == expected
    assert torch.is_grad_enabled()


def test_paused_streams_go_on_where_they_were(decoder):
    prompts = random_prompts(6, 7)
    expected = [result.text for result in decoder.generate(prompts, max_new_tokens=24)]
    streams, texts = [decoder.stream(p, max_new_tokens=24) for p in prompts], ["", ""]
    for pieces in itertools.zip_longest(*streams, fillvalue=""):
        texts = [text + piece for text, piece in zip(texts, pieces, strict=True)]
        decoder.generate(random_prompts(5), max_new_tokens=24)
    assert texts == expected


def test_a_stream_uses_the_batch_and_graph_of_generate_and_gives_them_back(decoder):
    (prompt,) = random_prompts(6)
    decoder.generate([prompt], max_new_tokens=20)
    ready = decoder.scheduler.latest
    drain(decoder.stream(prompt, max_new_tokens=20))
    assert decoder.scheduler.latest is ready


def test_a_bad_setting_is_refused_at_the_call(decoder):
    with pytest.raises(InputError, match="temperature"):
        decoder.stream("why?", temperature=-1)
    with pytest.raises(InputError, match="The prompt must be"):
        decoder.stream(["why?", "and?"])
