"""Each shape of record gives its messages, or the cause of its refusal."""

import pytest

from drafthead.data.readers.schemas import messages_of
from drafthead.errors import InputError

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
    return [(m["role"], m["content"]) for m in messages_of(record, columns)]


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
        (7, "not 7"),
    ],
)
def test_a_broken_or_ambiguous_record_gives_the_cause(record, cause):
    with pytest.raises(InputError, match=cause):
        pairs(record)
