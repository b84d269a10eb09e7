"""Messages as chat APIs have them, in the one form that transformers' chat templates read."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from drafthead.errors import InputError

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALL_KEYS = ("tool_calls", "function_call")
LABEL_KEYS = ("tool_call_id", "name")
MESSAGE_KEYS = ("role", "content", *REASONING_KEYS, *CALL_KEYS, *LABEL_KEYS)


def normalize_messages(messages: Iterable[Any], *, skip_media: bool = False) -> list[Message]:
    """OpenAI's or Anthropic's messages, each as a `role` and a `content` that is a string.

    `reasoning_content`, `tool_calls`, `tool_call_id` and `name` appear only where they have a
    value. Roles and unknown keys stay as they are. An image or another part without text is
    refused, or left out with `skip_media`. An `InputError` gives only the cause, in lower case and
    without a full stop, so that the caller can put the place before it.
    """
    return [each for message in messages for each in _normalize(message, skip_media)]


def short_repr(value: object) -> str:
    text = repr(value[:50] if isinstance(value, str) else value)
    return text if len(text) <= 50 else text[:49] + "…"


def _normalize(message: Any, skip_media: bool) -> list[Message]:
    """One message, after a `tool` message for each `tool_result` block in it."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'the message {short_repr(message)} has no "role"')
    if not any(key in message for key in ("content", *REASONING_KEYS, *CALL_KEYS)):
        raise InputError(f'the message {short_repr(message)} has no "content"')

    texts, thoughts, calls, results = [], [], [], []
    for part in _as_list(message.get("content")):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in ("thinking", "reasoning", "redacted_thinking"):
            thoughts += _as_list(_first(part, (*REASONING_KEYS, "text")))
        elif kind in ("tool_use", "tool_call"):
            calls.append(part)
        elif kind == "tool_result":
            call_id = _first(part, ("tool_use_id", "tool_call_id"))
            result = {"role": "tool", "content": part.get("content"), "tool_call_id": call_id}
            results += _normalize(result, skip_media)
        elif message["role"] == "tool" and _is_json_result(part):
            texts.append(json.dumps(part, ensure_ascii=False, default=str))
        else:
            texts.append(part)

    normal = {"role": message["role"], "content": _text(texts, skip_media)}
    reasoning = _first(message, REASONING_KEYS)
    if isinstance(reasoning, str | list):  # some data sets have a flag of this name
        thoughts = _as_list(reasoning)
    optional = {
        "reasoning_content": _text(thoughts, skip_media),
        "tool_calls": [_tool_call(call) for call in _calls(_first(message, CALL_KEYS)) or calls],
        **{key: _text([message.get(key)], skip_media) for key in LABEL_KEYS},
    }
    normal |= {key: value for key, value in optional.items() if value}
    if results and len(normal) == 2 and not normal["content"]:
        return results
    return [*results, normal | {k: v for k, v in message.items() if k not in MESSAGE_KEYS}]


def _is_json_result(part: Any) -> bool:
    return isinstance(part, Mapping) and "text" not in part and "type" not in part


def _text(parts: Iterable[Any], skip_media: bool) -> str:
    texts = []
    for part in parts:
        text = part
        if isinstance(part, Mapping) and ("text" in part or (skip_media and "type" in part)):
            text = part.get("text")
        if isinstance(text, Mapping | list | tuple | set | bytes) or text is ...:
            raise InputError(f"{short_repr(text)} is not text")
        texts.append("" if text is None else str(text))
    return "\n".join(filter(None, texts))


def _calls(value: Any) -> list[Any]:
    return [_parse_json(call) for call in _as_list(_parse_json(value))]


def _tool_call(call: Any) -> dict[str, Any]:
    """From OpenAI's call, from its `function` alone, or from Anthropic's `tool_use` block."""
    function = _parse_json(call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'the tool call {short_repr(call)} has no "name"')
    given = _first(function, ("arguments", "input", "parameters", "args"))
    parsed = _parse_json(given)
    arguments = {} if parsed is None else parsed if isinstance(parsed, Mapping) else given
    call_id = _first(call, ("id", "call_id"))
    return {
        "type": "function",
        **({} if call_id is None else {"id": str(call_id)}),
        "function": {"name": function["name"], "arguments": arguments},
    }


def _parse_json(value: Any) -> Any:
    """The value of JSON text. Anything else stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


def _first(fields: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) not in (None, "", [])), None)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
