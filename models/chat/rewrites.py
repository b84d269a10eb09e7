"""Rewriting a conversation that a chat template would refuse, or render only in part."""

import hashlib
import json
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from drafthead.models.chat.messages import Messages, message

SEPARATOR = "\n\n"  # between joined messages, and between all for a model with no template
CALL_ID_LENGTH = 9  # the only one that Mistral's templates accept


def message_kinds(messages: Messages) -> list[str]:
    """Each message's role, with system and tool messages told apart by where they stand."""
    has_calls = any(each.get("tool_calls") for each in messages)
    names = {"system": "later system", "tool": "tool result" if has_calls else "tool"}
    roles: list[str] = [each["role"] for each in messages]
    kinds = [names.get(role, role) for role in roles]
    return ["opening system", *kinds[1:]] if kinds[:1] == ["later system"] else kinds


def alternating(messages: Messages, as_user: set[str]) -> Messages:
    """The same text with the user first and neighbours of one role joined, tool results apart."""
    joined: list[dict[str, Any]] = []
    for kind, each in zip(message_kinds(messages), messages, strict=True):
        each = message("user", each["content"]) if kind in as_user else dict(each)
        if "tool result" in as_user:
            each.pop("tool_calls", None)
        role = each["role"]
        if role == "assistant" and not (each["content"].strip() or each.get("tool_calls")):
            continue
        if role == "assistant" and all(earlier["role"] == "system" for earlier in joined):
            joined.append(message("user", ""))
        if joined and joined[-1]["role"] == role != "tool" and not joined[-1].get("tool_calls"):
            texts = filter(None, (joined[-1]["content"], each["content"]))
            joined[-1] |= each | {"content": SEPARATOR.join(texts)}
        else:
            joined.append(each)
    return joined


def one_call_a_turn(messages: Messages) -> Messages:
    """Parallel tool calls one after another, each followed by its result."""
    serial: list[Mapping[str, Any]] = []
    rest = deque(messages)
    while rest:
        each = rest.popleft()
        if len(calls := each.get("tool_calls") or []) < 2:
            serial.append(each)
            continue
        results = []
        while rest and rest[0]["role"] == "tool":
            results.append(rest.popleft())
        ids = [result.get("tool_call_id") for result in results]
        for call in calls:
            serial.append({**each, "tool_calls": [call]})
            each = message("assistant", "")  # the text and the reasoning go with the first call
            # A result without an id answers the first call that has none yet.
            for key in (call.get("id"), None):
                if key in ids:
                    serial.append(results.pop(ids.index(key)))
                    ids.remove(key)
                    break
        serial += results
    return serial


def _with_short_call_ids(messages: Messages) -> Messages:
    def short(call_id: object) -> str:
        if isinstance(call_id, str) and len(call_id) == CALL_ID_LENGTH:
            return call_id
        return hashlib.sha256(repr(call_id).encode()).hexdigest()[:CALL_ID_LENGTH]

    return [
        {**each, "tool_call_id": short(each.get("tool_call_id"))}
        if each["role"] == "tool"
        else each
        for each in _map_calls(messages, lambda call: call | {"id": short(call.get("id"))})
    ]


def with_json_arguments(messages: Messages) -> Messages:
    def as_text(function: Mapping[str, Any]) -> dict[str, Any]:
        arguments = function.get("arguments")
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return {**function, "arguments": text}

    return _map_calls(messages, lambda call: call | {"function": as_text(call.get("function", {}))})


def _map_calls(messages: Messages, change: Callable[[dict[str, Any]], dict[str, Any]]) -> Messages:
    return [
        {**each, "tool_calls": [*map(change, each["tool_calls"])]}
        if each.get("tool_calls")
        else each
        for each in messages
    ]


def _without_call_preambles(messages: Messages) -> Messages:
    """gpt-oss takes reasoning or text before a tool call, but not both."""
    return [
        {**each, "content": ""} if each.get("tool_calls") and "reasoning_content" in each else each
        for each in messages
    ]


# Tried in this order on a conversation that the template refuses, each with its warning
REWRITES: list[tuple[Callable[[Messages], Messages], str]] = [
    (_with_short_call_ids, f"needs call ids of {CALL_ID_LENGTH} characters, so they are replaced"),
    (with_json_arguments, "needs a tool call's arguments as text, so they are given as JSON"),
    (_without_call_preambles, "refuses text between reasoning and a tool call, so it is left out"),
    (
        lambda messages: alternating(_with_short_call_ids(messages), {"later system", "tool"}),
        "needs the user and the assistant to alternate, so some messages are joined",
    ),
    (
        lambda messages: alternating(messages, {"later system", "tool", "tool result"}),
        "refuses some tool calls, so they are left out and their results become the user's text",
    ),
]
