from collections import Counter

import pytest
from transformers import AutoTokenizer

from drafthead import Decoder
from drafthead.data import answers
from drafthead.data.answers import LOOPING, NO_ROOM, kept_answers, regenerated_answers
from drafthead.data.writer import Writer
from drafthead.models.chat import Chat
from tests.helpers import STOP, TEMPLATE, chat_of, without_stops

DEFAULT_SYSTEM = TEMPLATE.replace(
    "{% for", "{% if messages[0].role != 'system' %}s:be kind</s>\n{% endif %}{% for"
)
NO_STOP = TEMPLATE.replace("</s>", ".")
THINKING = TEMPLATE.replace("%}a:", "%}a:hmm ")


def kept(folder, messages, template=TEMPLATE, max_length=100):
    """The examples as text with its special tokens, and what was skipped."""
    tokenizer, skipped = AutoTokenizer.from_pretrained(folder), Counter()
    tokenizer.chat_template = template
    examples = kept_answers([messages], Chat(tokenizer, [STOP]), max_length, skipped)
    return [tuple(map(tokenizer.decode, example)) for example in examples], skipped


@pytest.mark.parametrize(
    ("template", "prompt", "answer"),
    [
        (TEMPLATE, "<s>u:hi</s>a:", "hello</s>"),
        (DEFAULT_SYSTEM, "<s>s:be kind</s>u:hi</s>a:", "hello</s>"),
        (NO_STOP, "<s>u:hi.a:", "hello.</s>"),
        (THINKING, "<s>u:hi</s>a:hmm ", "hello</s>"),
        (None, "<s>hi", "hello</s>"),
    ],
    ids=["own BOS", "default system prompt", "no stop token", "open turn differs", "no template"],
)
def test_the_answer_and_its_stop_token_are_learned(tiny_folder, template, prompt, answer):
    (example,), skipped = kept(tiny_folder, chat_of("hi", "hello"), template)
    assert [text.replace("\n", "") for text in example] == [prompt, answer]
    assert example[1].endswith("</s>")
    assert not skipped


def test_each_turn_is_an_example_whose_prompt_is_the_one_used_in_decoding(tiny):
    messages = chat_of("hi", "hello", "more?", "no", "unanswered")
    examples = list(kept_answers([messages], tiny.chat, 100, Counter()))
    assert [p for p, _ in examples] == [Decoder(tiny).encode(messages[:n]) for n in (1, 3)]
    assert [tiny.chat.decode(answer) for _, answer in examples] == ["hello", "no"]


def test_the_real_models_template_gives_the_answer_and_one_stop_token(real):
    messages = chat_of("Hi", "Hello there.")
    ((prompt, answer),) = kept_answers([messages], real.chat, 100, Counter())
    assert prompt == real.chat.tokenizer.apply_chat_template(
        messages[:1], add_generation_prompt=True, return_dict=False
    )
    assert real.chat.tokenizer.decode(answer) == "Hello there.<|im_end|>"


def test_a_long_answer_is_cut_and_a_prompt_with_no_room_is_counted(tiny_folder):
    messages = chat_of("hi", "a long answer", "more?", "no")
    examples, skipped = kept(tiny_folder, messages, max_length=15)
    assert examples == [("<s>u:hi</s>\na:", "a long")]
    assert skipped == {NO_ROOM: 1}


def test_a_greeting_and_a_blank_answer_are_not_learned(tiny_folder):
    examples, _ = kept(tiny_folder, chat_of("", "welcome", "hi", "  ", "well?", "yes")[1:])
    assert [answer for _, answer in examples] == ["yes</s>"]


@pytest.mark.parametrize("answered", [True, False], ids=["answers replaced", "questions only"])
def test_regenerated_answers_are_the_models_own_turn_by_turn(tiny, answered):
    base = without_stops(tiny)
    messages = chat_of("hi", "old answer", "more?", "old too")[:: 1 if answered else 2]
    examples = list(regenerated_answers([messages], Writer(base, 0), 12, 100, Counter()))
    decoder = Decoder(base)
    first = decoder.generate("hi", max_new_tokens=12)
    follow_up = chat_of("hi", first.text, "more?")
    (second,) = decoder.generate([follow_up], max_new_tokens=12)
    assert examples == [
        (decoder.encode("hi"), first.token_ids),
        (decoder.encode(follow_up), second.token_ids),
    ]


def test_regeneration_keeps_to_the_length_limit(tiny):
    writer, skipped = Writer(without_stops(tiny), 0), Counter()
    conversations = [chat_of("x" * 500), chat_of("hi"), chat_of("x" * 7)]
    ((prompt, answer),) = regenerated_answers(conversations, writer, 12, 15, skipped)
    assert (len(prompt), len(answer)) == (9, 6)
    assert skipped == {NO_ROOM: 2}


def test_an_answer_that_loops_is_counted_and_ends_its_conversation(tiny, monkeypatch):
    monkeypatch.setattr(answers, "loops", lambda _: True)
    writer, skipped = Writer(without_stops(tiny), 0), Counter()
    assert not list(regenerated_answers([chat_of("hi", "a", "more?")], writer, 4, 100, skipped))
    assert skipped == {LOOPING: 1}
