"""Answers that the base model writes. tests/data/test_examples.py has the recorded ones."""

import copy
import dataclasses
import string

import pytest

from drafthead import Decoder, InputError
from drafthead.data.distill import answers
from drafthead.data.distill.generator import TextGenerator
from drafthead.data.examples import ExampleBuilder
from drafthead.data.readers.conversations import Conversation
from drafthead.data.stats import (
    AT_BUDGET,
    AT_LENGTH,
    AT_REASONING_BUDGET,
    LOOPING,
    NO_ROOM,
    REFUSED,
    DataStats,
)
from drafthead.models.chat.tokenizer import Chat
from tests.helpers import chat_of, without_stops
from tests.models.chat.templates import AGENT, PICKY, TOOLS, ScriptedModel, chat_with, tool_use


def regenerated(base, conversations, tokens, max_length=100, **options):
    builder = ExampleBuilder(base.chat, max_length, max_length, DataStats(), **options)
    placed = [Conversation(each, None, f"line {n}") for n, each in enumerate(conversations, 1)]
    writer = answers.AnswerWriter(TextGenerator(base, 0), builder, tokens)
    return list(writer.regenerate(placed)), builder.stats


@pytest.mark.parametrize("answered", [True, False], ids=["answers replaced", "questions only"])
def test_regenerated_answers_are_the_models_own_turn_by_turn(tiny, answered):
    base = without_stops(tiny)
    messages = chat_of("hi", "old answer", "more?", "old too")[:: 1 if answered else 2]
    examples, stats = regenerated(base, [messages], 12)
    assert stats.truncated == {AT_BUDGET: 2}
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
    ((prompt, answer),), stats = regenerated(without_stops(tiny), conversations, 12, 15)
    assert (len(prompt), len(answer)) == (9, 6)
    assert (stats.skipped, stats.truncated) == ({NO_ROOM: 2}, {AT_LENGTH: 1})


def test_an_answer_that_loops_is_counted_and_ends_its_conversation(tiny, monkeypatch):
    monkeypatch.setattr(answers, "loops", lambda _: True)
    examples, stats = regenerated(without_stops(tiny), [chat_of("hi", "a", "more?")], 4)
    assert (examples, stats.skipped) == ([], {LOOPING: 1})


def test_a_refused_prompt_is_named_or_on_request_counted(tiny):
    tokenizer = copy.deepcopy(tiny.chat.tokenizer)
    tokenizer.chat_template = PICKY
    base = dataclasses.replace(tiny, chat=Chat(tokenizer, []))
    conversations = [chat_of("hi"), chat_of("taboo")]
    with pytest.raises(InputError, match=r"^line 2: .*refuses.*data\.skip_broken"):
        regenerated(base, conversations, 4)
    examples, stats = regenerated(base, conversations, 4, skip_broken=True)
    assert (len(examples), stats.skipped) == (1, {REFUSED: 1})


def scripted(records, answer_tokens=50, **options):
    """Each example as text, and the counts."""
    chat = chat_with(AGENT, markers=["<think>", "</think>"])
    builder = ExampleBuilder(chat, 200, 300, DataStats())
    writer = answers.AnswerWriter(ScriptedModel(chat), builder, answer_tokens, **options)
    placed = [Conversation(category=None, place="", **record) for record in records]
    return [tuple(map(chat.tokenizer.decode, e)) for e in writer.regenerate(placed)], builder.stats


def test_only_reasoning_gets_more_tokens_and_the_share_that_finishes_is_counted():
    records = [{"messages": chat_of(text)} for text in ("a", "abcdefgh", string.ascii_letters)]
    records.append({"messages": chat_of("a"), "chat_template_kwargs": {"enable_thinking": False}})
    examples, stats = scripted(records, answer_tokens=2, reasoning_tokens=12)
    assert [answer for _, answer in examples] == [
        "<think>a</think>So.</s>",
        "<think>abcdefgh</think>So.</s>",
        "<think>abcdefghijklm",
        "So",
    ]
    assert stats.truncated == {AT_REASONING_BUDGET: 1, AT_BUDGET: 1}
    assert (stats.began_reasoning, stats.finished_reasoning) == (3, 2)


def test_thinking_modes_share_the_conversations_and_a_records_own_wins():
    records = [{"messages": chat_of("a")} for _ in range(4)]
    records[2]["chat_template_kwargs"] = {"enable_thinking": False}
    modes = [{"enable_thinking": True}, {"enable_thinking": False}]
    examples, _ = scripted(records, thinking_modes=modes)
    assert [answer.startswith("<think>") for _, answer in examples] == [True, False, False, False]


@pytest.mark.parametrize(("tokens", "reply"), [(50, "So."), (4, "")], ids=["whole", "unfinished"])
def test_the_next_turn_has_the_answer_without_its_reasoning(tokens, reply):
    (_, (prompt, _)), _ = scripted([{"messages": chat_of("abcdef", "old", "more")}], tokens)
    assert prompt == f"[user]abcdef</s>[assistant]{reply}</s>[user]more</s>[assistant]"


def test_a_tools_result_follows_the_recorded_call_that_it_answers():
    (first, second), _ = scripted([{"messages": tool_use(), "tools": TOOLS}])
    assert first[0] == "[tool]look[user]Rain?</s>[assistant]"
    assert second[0].startswith(f'{first[0]}<call>{{"name": "look"')
    assert second[1] == "<think>Dry</think>So.</s>"


def test_a_pre_tokenized_prompt_is_answered_as_it_is():
    prompt = "[user]a</s>[assistant]"
    chat = chat_with(AGENT, markers=["<think>", "</think>"])
    ids, old = chat.encode_continuations([prompt, "old</s>"])
    record = {"messages": [], "input_ids": ids + old, "loss_mask": [0] * len(ids) + [1] * len(old)}
    assert scripted([record])[0] == [(prompt, "<think>a</think>So.</s>")]
