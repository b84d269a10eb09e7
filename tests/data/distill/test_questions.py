import dataclasses

import pytest
from transformers import AutoTokenizer

from drafthead import InputError
from drafthead.data.distill.generator import TextGenerator
from drafthead.data.distill.questions import KINDS, OPENERS, STEERED, QuestionWriter, check_mix
from drafthead.models.chat.template import PLACEHOLDER
from drafthead.models.chat.tokenizer import Chat
from tests.helpers import chat_of, composed
from tests.models.chat.templates import CHANNELS, chat_with


def ask(base, mix, seed=0, count=8):
    return QuestionWriter(
        TextGenerator(base, seed), prompt_tokens=8, document_tokens=16
    ).first_turns(count, mix)


def test_the_config_lists_every_kind():
    assert composed("train")["data"]["mix"].keys() == set(KINDS)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_gives_distinct_prompts(tiny, kind):
    conversations = ask(tiny, {kind: 1})
    texts = [messages[0]["content"] for messages in conversations]
    assert conversations == [chat_of(text) for text in texts]
    assert 4 <= len(set(texts)) == len(texts) <= 8
    assert all(text.strip() and "{" not in text and PLACEHOLDER not in text for text in texts)
    if kind in STEERED:
        assert all(text.startswith(tuple(o.strip() for o in OPENERS[kind])) for text in texts)


def test_the_seed_decides_the_prompts(tiny):
    mix = {"free": 1, "code": 1}
    assert ask(tiny, mix, seed=1) == ask(tiny, mix, seed=1) != ask(tiny, mix, seed=2)


def test_a_model_with_no_template_asks_too(tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny.folder)
    tokenizer.chat_template = None
    base = dataclasses.replace(tiny, chat=Chat(tokenizer, tiny.chat.stop_ids))
    assert len(ask(base, dict.fromkeys(KINDS, 1), count=24)) >= 16


def test_a_question_ends_with_the_users_turn_even_if_that_is_no_stop_token(tiny, monkeypatch):
    base = dataclasses.replace(tiny, chat=chat_with(CHANNELS))
    generator = TextGenerator(base, 0)
    written = base.chat.encode_continuations(["And?<end>[assistant]<final>No."])
    monkeypatch.setattr(generator, "complete", lambda *_: written)
    assert QuestionWriter(generator, 8, 16).follow_ups([chat_of("hi", "hello")]) == ["And?"]


@pytest.mark.parametrize(
    ("mix", "message"),
    [({"poetry": 1}, "poetry"), ({"code": -1}, "data.mix.code"), ({"code": 0}, "above 0")],
)
def test_a_bad_mix_is_refused_by_name(mix, message):
    with pytest.raises(InputError, match=message):
        check_mix(mix)
