"""Reasoning, tool calls and tool results give the same messages however they were stored."""

import json

import pytest

from drafthead.data.readers.records import conversation_of
from drafthead.data.readers.turns import messages_of

ARGUMENTS = {"port": "Eastquay"}
FUNCTION = {"name": "tides", "arguments": ARGUMENTS}
CALL = {"type": "function", "function": FUNCTION}
ASKED, ANSWERED = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
THOUGHT = ANSWERED | {"reasoning_content": "R"}
CALLED = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "14:05"}


def sharegpt(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


REASONING = {
    "reasoning_content": [THOUGHT],
    "reasoning": [ANSWERED | {"reasoning": "R"}],
    "thinking": [ANSWERED | {"Thinking": "R"}],
    "block": [ANSWERED | {"content": [{"type": "thinking", "thinking": "R"}, {"text": "A"}]}],
    "channel roles": sharegpt(("assistant_analysis", "R"), ("assistant_final", "A")),
    "harmony": [
        {"role": "assistant", "channel": "analysis", "content": "R"},
        ANSWERED | {"channel": "final"},
    ],
    "responses": [{"type": "reasoning", "summary": [{"text": "R"}]}, ANSWERED],
    "json text": [json.dumps(THOUGHT)],
}
CALLS = {
    "openai": [CALLED, RESULT],
    "arguments as text": [
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [{"function": FUNCTION | {"arguments": json.dumps(ARGUMENTS)}}],
        },
        RESULT,
    ],
    "calls as text": [CALLED | {"tool_calls": json.dumps([FUNCTION])}, RESULT],
    "function_call": [
        {"role": "assistant", "function_call": FUNCTION},
        {"role": "function", "content": "14:05"},
    ],
    "llama-factory": sharegpt(("function_call", json.dumps(FUNCTION)), ("observation", "14:05")),
    "ms-swift": sharegpt(("tool_call", json.dumps([FUNCTION])), ("tool_response", "14:05")),
    "anthropic": [
        ANSWERED | {"content": [{"type": "tool_use", "name": "tides", "input": ARGUMENTS}]},
        ASKED | {"content": [{"type": "tool_result", "content": "14:05"}]},
    ],
    "responses": [
        {"type": "function_call", "name": "tides", "arguments": json.dumps(ARGUMENTS)},
        {"type": "function_call_output", "output": "14:05"},
    ],
    "harmony": [
        {"role": "assistant", "recipient": "functions.tides", "content": json.dumps(ARGUMENTS)},
        RESULT,
    ],
}


@pytest.mark.parametrize("turns", REASONING.values(), ids=REASONING)
def test_reasoning_joins_its_answer(turns):
    assert messages_of([ASKED, *turns]) == ([ASKED, THOUGHT], {})


@pytest.mark.parametrize("turns", CALLS.values(), ids=CALLS)
def test_a_call_and_its_result_take_openais_form(turns):
    assert messages_of([ASKED, *turns, ANSWERED])[0] == [ASKED, CALLED, RESULT, ANSWERED]


def test_reasoning_text_and_parallel_calls_in_separate_turns_are_one_message():
    call = ("function_call", json.dumps(FUNCTION))
    turns = sharegpt(("assistant_analysis", "R"), ("assistant_commentary", "A"), call, call)
    assert messages_of(turns)[0] == [THOUGHT | {"tool_calls": [CALL, CALL]}]


@pytest.mark.parametrize("missing", [None, float("nan"), "", [], {}])
def test_a_missing_value_is_no_call(missing):
    assert messages_of([ANSWERED | {"tool_calls": missing}])[0] == [ANSWERED]


def test_whole_assistant_messages_are_not_merged():
    assert messages_of([ANSWERED, CALLED, CALLED])[0] == [ANSWERED, CALLED, CALLED]


def test_a_call_in_a_models_own_syntax_stays_text():
    (message,), _ = messages_of(sharegpt(("function_call", "tides(port='Eastquay')")))
    assert message == {"role": "assistant", "content": "tides(port='Eastquay')"}


def test_a_result_stays_linked_to_its_call():
    call = {"type": "function_call", "id": "item", "call_id": "7"} | FUNCTION
    result = {"type": "function_call_output", "call_id": "7", "output": "14:05"}
    messages, _ = messages_of([call, result, {"role": "functions.tides", "content": "14:05"}])
    assert messages == [
        CALLED | {"tool_calls": [CALL | {"id": "7"}]},
        RESULT | {"tool_call_id": "7"},
        RESULT | {"name": "tides"},
    ]


def test_a_reasoning_effort_turn_is_a_template_switch():
    turns = [*sharegpt(("assistant_reasoning_effort", "High")), ASKED]
    conversation = conversation_of({"conversations": turns}, "", [])
    assert conversation.messages == [ASKED]
    assert conversation.chat_template_kwargs == {"reasoning_effort": "high"}
