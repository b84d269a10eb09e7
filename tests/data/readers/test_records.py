"""Each shape of record gives its messages, or the cause of its refusal."""

import json

import pytest

from drafthead.data.readers.conversations import read_conversations
from drafthead.data.readers.records import conversation_of
from drafthead.errors import InputError
from tests.data.readers.file_variants import FORMATS, Variant

Q, A, S = ("user", "Q"), ("assistant", "A"), ("system", "S")
USER, ASSISTANT = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
PARTS = [{"type": "text", "text": "a"}, {"type": "image_url"}, {"type": "text", "text": "b"}]

SHAPES = {
    "sharegpt": ({"system": "S", "conversations": [{"from": "human", "value": "Q"}]}, [S, Q]),
    "letter case": ({"Messages": [{"Role": "User ", "CONTENT": "Q"}]}, [Q]),
    "content parts": ({"messages": [{"role": "user", "content": PARTS}]}, [("user", "a\nb")]),
    "tool call": (
        {"messages": [{"role": "assistant", "tool_calls": []}, {"role": "function", "content": 4}]},
        [("assistant", ""), ("tool", "4")],
    ),
    "messages beside a prompt": ({"prompt": "Q", "messages": [USER, ASSISTANT]}, [Q, A]),
    "bare list": ([USER, ASSISTANT], [Q, A]),
    "json in a cell": ({"messages": '[{"role": "user", "content": "Q"}]'}, [Q]),
    "python in a cell": ({"messages": str([USER])}, [Q]),
    "numpy in a cell": ({"turns": "['Q' \"it's\"\n 'Q']"}, [Q, ("user", "it's"), Q]),
    "numpy's messages in a cell": ({"messages": f"[{USER}\n {ASSISTANT}]"}, [Q, A]),
    "alpaca": (
        {"instruction": "Q", "input": "x", "output": "A", "text": "all of it"},
        [("user", "Q\n\nx"), A],
    ),
    "alpaca history": ({"instruction": "Q", "history": [["Q", "A"]]}, [Q, A, Q]),
    "input and output": ({"input": "Q", "output": "A"}, [Q, A]),
    "system prompt": ({"System Prompt": "S", "question": "Q", "response": "A"}, [S, Q, A]),
    "pair of message lists": ({"prompt": [USER], "completion": [ASSISTANT]}, [Q, A]),
    "gsm8k": ({"question": "Q", "answer": "A"}, [Q, A]),
    "zero as an answer": ({"question": "Q", "answer": 0}, [Q, ("assistant", "0")]),
    "missing answer": ({"question": "Q", "answer": float("nan")}, [Q]),
    "humaneval": ({"prompt": "Q", "canonical_solution": "x", "test": "y"}, [Q]),
    "mt-bench": ({"turns": ["Q", "Q"], "reference": ["x", "y"]}, [Q, Q]),
    "mt-bench on the hub": ({"prompt": ["Q", "Q"], "reference": []}, [Q, Q]),
    "turns with answers": ({"prompt": ["Q", "Q"], "answer": ["A", "A"]}, [Q, A, Q, A]),
    "text": ({"text": "Q"}, [Q]),
    "string": ("Q", [Q]),
    "empty": ({"conversations": [], "id": 1}, []),
}


def pairs(record, columns=()):
    return [(m["role"], m["content"]) for m in conversation_of(record, "", columns).messages]


@pytest.mark.parametrize(("record", "expected"), SHAPES.values(), ids=SHAPES)
def test_a_known_shape_gives_its_messages(record, expected):
    assert pairs(record) == expected


def test_columns_override_the_known_names():
    record = {"prompt": "x", "Left Side": "Q", "right": "A"}
    assert pairs(record, ["left_side", "RIGHT"]) == [Q, A]
    assert pairs(record, ["Left Side"]) == [Q]
    with pytest.raises(InputError, match="'middle', which is not among 'prompt', 'Left Side'"):
        pairs(record, ["middle"])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"left": "Q", "right": "A"}, "'left', 'right'.*columns="),
        ({"prompt": "x", "question": "y"}, "'prompt', 'question' could be the prompt.*columns="),
        ({"prompt": "x", "Prompt": "y"}, "two columns named 'prompt'"),
        ({"prompt": "", "answer": "A"}, "no prompt"),
        ({"question": "Q", "answer": ["x", "y"]}, "2 answers follow 1"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "'narrator'"),
        ({"messages": [{"role": "user", "contnet": "x"}]}, 'no "content"'),
        ({"messages": [{"role": "user", "content": {"a": 1}}]}, "is not text"),
        ({"messages": ["Q", "A"]}, 'no "role"'),
        ({"messages": "Q"}, "must hold a list"),
        ({"role": "assistant", "text": "A"}, "one message"),
        ({"prompt": "half an emoji \ud83d"}, "not valid Unicode"),
        ({"turns": "['Q', ..., 'Q']"}, "is not text"),
        ({"turns": "[" * 101 + "]" * 101}, "limit of 100 levels"),
        ({"turns": "[" * 100_000}, "limit of 100 levels"),
        ({"prompt": "Q", "tools": [{"description": "x"}]}, 'the tool .* has no "name"'),
        ({"prompt": "Q", "tools": '[{"name": "cut'}, "'tools' is not valid JSON"),
        ({"prompt": "Q", "chat_template_kwargs": "off"}, "must be an object"),
        (7, "not 7"),
    ],
)
def test_a_broken_or_ambiguous_record_gives_the_cause(record, cause):
    with pytest.raises(InputError, match=cause):
        pairs(record)


def tool(name, argument):
    parameters = {"type": "object", "properties": {argument: {"type": "string"}}}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def call(name, argument):
    return {"type": "function", "function": {"name": name, "arguments": {argument: "x"}}}


@pytest.mark.parametrize("format", FORMATS)
def test_tools_calls_and_switches_come_back_from_every_format(tmp_path, format):
    """Parquet pads each row with the other's keys."""
    records = [
        {
            "messages": [USER, ASSISTANT | {"tool_calls": [call(name, argument)]}],
            "tools": [tool(name, argument)],
            "chat_template_kwargs": {argument: False},
        }
        for name, argument in (("tides", "port"), ("say", "text"))
    ]
    variant = Variant(format)
    (path := tmp_path / variant.name).write_bytes(variant.encode(records))
    found = [{key: getattr(c, key) for key in records[0]} for c in read_conversations(path)]
    assert found == records


@pytest.mark.parametrize("key", ["tools", "Functions"])
def test_tools_are_read_beside_named_columns_too(key):
    record = {"left": "Q", key: json.dumps([tool("tides", "port")["function"]])}
    assert conversation_of(record, "", ["left"]).tools == [tool("tides", "port")]


@pytest.mark.parametrize("tools", ["hammer, saw", ["hammer"], "[]", "", None, float("nan"), 3])
def test_a_tools_column_without_schemas_is_ignored(tools):
    assert conversation_of({"prompt": "Q", "tools": tools}, "", []).tools is None


def test_a_null_in_json_arguments_is_kept():
    calls = [{"name": "tides", "arguments": {"port": None}}]
    answer = conversation_of({"prompt": "Q", "tool_calls": calls}, "", []).messages[-1]
    assert answer["tool_calls"][0]["function"] == calls[0]


def test_xlams_answers_are_tool_calls():
    calls, tools = [call("tides", "port")], [tool("tides", "port")]
    record = {"query": "Q", "answers": json.dumps(calls), "tools": json.dumps(tools)}
    assert conversation_of(record, "", []).messages == [
        USER,
        {"role": "assistant", "content": "", "tool_calls": calls},
    ]


@pytest.mark.parametrize(
    ("reasoning", "more"), [("R", {"reasoning_content": "R"}), ("on", {}), (True, {}), ("", {})]
)
def test_a_reasoning_column_is_the_answers_unless_it_names_a_mode(reasoning, more):
    record = {"question": "Q", "reasoning": reasoning, "answer": "A"}
    assert conversation_of(record, "", []).messages == [USER, ASSISTANT | more]


def test_reasoning_effort_is_a_switch_and_chat_template_kwargs_win():
    record = {"prompt": "Q", "reasoning_effort": "low"}
    assert conversation_of(record, "", []).chat_template_kwargs == {"reasoning_effort": "low"}
    record["chat_template_kwargs"] = "{'reasoning_effort': 'high'}"
    assert conversation_of(record, "", []).chat_template_kwargs == {"reasoning_effort": "high"}
