"""Answers that the base model writes. test_masks.py has those that are kept."""

import copy
import dataclasses

import pytest

from drafthead import Decoder, InputError
from drafthead.data import examples as answers
from drafthead.data.distill.generator import TextGenerator
from drafthead.data.examples import AT_BUDGET, AT_LENGTH, LOOPING, NO_ROOM, REFUSED, Examples, Tally
from drafthead.data.readers.conversations import Conversation
from drafthead.models.chat.tokenizer import Chat
from tests.data.templates import PICKY
from tests.helpers import chat_of, without_stops


def regenerated(base, conversations, tokens, max_length=100, **options):
    examples = Examples(base.chat, max_length, Tally(), **options)
    placed = [Conversation(each, None, f"line {n}") for n, each in enumerate(conversations, 1)]
    return list(examples.regenerated(placed, TextGenerator(base, 0), tokens)), examples.tally


@pytest.mark.parametrize("answered", [True, False], ids=["answers replaced", "questions only"])
def test_regenerated_answers_are_the_models_own_turn_by_turn(tiny, answered):
    base = without_stops(tiny)
    messages = chat_of("hi", "old answer", "more?", "old too")[:: 1 if answered else 2]
    examples, tally = regenerated(base, [messages], 12)
    assert tally.truncated == {AT_BUDGET: 2}
    decoder = Decoder(base)
    first = decoder.generate("hi", max_new_tokens=12)
    follow_up = chat_of("hi", first.text, "more?")
    (second,) = decoder.generate([follow_up], max_new_tokens=12)
    assert examples == [
        (decoder.encode("hi"), first.token_ids),
        (decoder.encode(follow_up), second.token_ids),
    ]


def test_regeneration_keeps_to_the_length_limit(tiny):
    conversations = [chat_of("x" * 500), chat_of("hi"), chat_of("x" * 7)]
    ((prompt, answer),), tally = regenerated(without_stops(tiny), conversations, 12, 15)
    assert (len(prompt), len(answer)) == (9, 6)
    assert (tally.skipped, tally.truncated) == ({NO_ROOM: 2}, {AT_LENGTH: 1})


def test_an_answer_that_loops_is_counted_and_ends_its_conversation(tiny, monkeypatch):
    monkeypatch.setattr(answers, "loops", lambda _: True)
    examples, tally = regenerated(without_stops(tiny), [chat_of("hi", "a", "more?")], 4)
    assert (examples, tally.skipped) == ([], {LOOPING: 1})


def test_a_refused_prompt_is_named_or_on_request_counted(tiny):
    tokenizer = copy.deepcopy(tiny.chat.tokenizer)
    tokenizer.chat_template = PICKY
    base = dataclasses.replace(tiny, chat=Chat(tokenizer, []))
    conversations = [chat_of("hi"), chat_of("taboo")]
    with pytest.raises(InputError, match=r"^line 2: .*refuses.*data\.skip_broken"):
        regenerated(base, conversations, 4)
    examples, tally = regenerated(base, conversations, 4, skip_refused=True)
    assert (len(examples), tally.skipped) == (1, {REFUSED: 1})
