"""Turn a list of turns, as data sets and API logs store them, into chat messages.

Some formats split one assistant message over several turns: its reasoning, its text and each tool
call. Those are merged again, since a chat template expects one message.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from drafthead.data.readers.fields import Fields, fields_of, first_filled, is_blank, key_of
from drafthead.errors import InputError
from drafthead.models.chat.messages import (
    CALL_KEYS,
    MESSAGE_KEYS,
    REASONING_KEYS,
    Message,
    normalize_messages,
    parse_json,
    short_repr,
)

ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts")
PAYLOAD_KEYS = frozenset((*CONTENT_KEYS, *REASONING_KEYS, *CALL_KEYS))  # a turn has at least one
# Kinds of turn that are only a part of an assistant message, and SpecForge's template switch.
REASONING, CALL, EFFORT = "reasoning", "call", "reasoning_effort"
KINDS = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("bot", "ai", "assistant_final", "assistant_commentary"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response"), "tool"),
    **dict.fromkeys(("function_response", "function_call_output"), "tool"),
    **dict.fromkeys(("assistant_analysis", "analysis", "reasoning"), REASONING),
    **dict.fromkeys(("function_call", "tool_call"), CALL),
    "assistant_reasoning_effort": EFFORT,
}
RESPONSES_ITEMS = ("reasoning", "function_call", "function_call_output")  # typed, with no role
HARMONY_TOOLS = "functions."  # gpt-oss's namespace for the caller's tools


def messages_of(turns: Iterable[Any]) -> tuple[list[Message], dict[str, Any]]:
    """The messages, and any template switch that was stored as a turn."""
    messages: list[Message] = []
    switches, after_reasoning = {}, False
    for kind, message in _parsed(turns):
        if kind == EFFORT:
            switches[EFFORT] = message["content"].strip().lower()
            continue
        continues = after_reasoning or (kind == CALL and "tool_calls" in message)
        if continues and messages and messages[-1]["role"] == message["role"] == "assistant":
            _merge(messages[-1], message)
        else:
            messages.append(message)
        after_reasoning = kind == REASONING
    return messages, switches


def _parsed(turns: Iterable[Any]) -> Iterator[tuple[str, Message]]:
    for turn in turns:
        kind, message = _parse_turn(turn)
        for normal in normalize_messages([message], skip_media=True):
            yield kind, normal


def _parse_turn(turn: Any) -> tuple[str, Message]:
    """Its kind, and a message that `normalize_messages` takes."""
    fields = fields_of(parse_json(turn))  # Parquet holds messages of mixed shapes as JSON text
    name = first_filled(fields, ROLE_KEYS)
    if name is None and fields.get("type") in RESPONSES_ITEMS:
        name, fields = fields["type"], _from_responses_item(fields)
    if name is None:
        raise InputError(f'the message {short_repr(turn)} has no "role" or "from"')
    if str(name).startswith(HARMONY_TOOLS):
        name, fields = "tool", fields | {"name": name}
    kind = KINDS.get(key_of(str(name)))
    if kind is None:
        raise InputError(f"the role {short_repr(name)} is not system, user, assistant or tool")
    if PAYLOAD_KEYS.isdisjoint(fields):
        raise InputError(f'the message {short_repr(turn)} has no "content" or "value"')

    content = next((fields[key] for key in CONTENT_KEYS if fields.get(key) is not None), "")
    message = {
        key: fields[key] for key in fields.keys() & MESSAGE_KEYS if not is_blank(fields[key])
    }
    message |= {"role": "assistant" if kind in (REASONING, CALL) else kind, "content": content}
    if isinstance(message.get("name"), str):
        message["name"] = message["name"].removeprefix(HARMONY_TOOLS)

    recipient = str(fields.get("recipient"))
    if kind == "assistant" and recipient.startswith(HARMONY_TOOLS):
        arguments = normalize_messages([message], skip_media=True)[-1]["content"]
        kind, content = CALL, {"name": recipient.removeprefix(HARMONY_TOOLS), "args": arguments}
    elif kind == "assistant" and fields.get("channel") == "analysis":
        kind = REASONING
    if kind == REASONING and content:
        message |= {"content": "", "reasoning_content": content}
    elif kind == CALL and _is_calls(content):  # otherwise it is in some model's own syntax
        message |= {"content": "", "tool_calls": content}
    return kind, message


def _from_responses_item(item: Fields) -> Fields:
    """An item of OpenAI's Responses API, with its payload as the `content`."""
    if item["type"] == "function_call":
        return {"content": item}
    content = first_filled(item, ("output", "content", "summary"))
    return {"content": content, "tool_call_id": item.get("call_id")}


def _is_calls(content: Any) -> bool:
    calls = parse_json(content)
    calls = calls if isinstance(calls, list) else [calls]
    return all(isinstance(call, dict) and ("name" in call or "function" in call) for call in calls)


def _merge(message: Message, rest: Message) -> None:
    for key in ("content", "reasoning_content"):
        if rest.get(key):
            message[key] = "\n".join(filter(None, (message.get(key), rest[key])))
    if "tool_calls" in rest:
        message["tool_calls"] = message.get("tool_calls", []) + rest["tool_calls"]
