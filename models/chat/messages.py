"""Messages and tools as chat APIs have them, in the one form that chat templates read."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from drafthead.errors import InputError, first_line

Message = dict[str, Any]
Messages = Sequence[Mapping[str, Any]]
Tool = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
CALL_KEYS = ("tool_calls", "function_call")
LABEL_KEYS = ("tool_call_id", "name")
MESSAGE_KEYS = ("role", "content", *REASONING_KEYS, *CALL_KEYS, *LABEL_KEYS)
SCHEMA_KEYS = ("input_schema", "inputSchema")  # Anthropic's and MCP's names for `parameters`
# The types of content part that a tool's result may have. Any other value is the result itself.
RESULT_PARTS = (
    *("text", "input_text", "output_text", "tool_result"),
    *("image", "image_url", "input_image"),
)


def message(role: str, content: str, **fields: Any) -> Message:
    return {"role": role, "content": content, **fields}


def normalize_messages(messages: Iterable[Any], *, skip_media: bool = False) -> list[Message]:
    """OpenAI's or Anthropic's messages, each as a `role` and a `content` that is a string.

    `reasoning_content`, `tool_calls`, `tool_call_id` and `name` appear only where they have a
    value. Roles and unknown keys stay as they are. An image or another part without text is
    refused, or left out with `skip_media`. An `InputError` gives only the cause, in lower case and
    without a full stop, so that the caller can put the place before it.
    """
    return [each for given in messages for each in _normalize(given, skip_media)]


def normalize_tools(tools: Any) -> list[Tool] | None:
    """Tool schemas, each as {"type": "function", "function": {"name": ...}}, or None for none.

    Takes OpenAI's form, its `function` alone, Anthropic's and MCP's, JSON text, and Python
    functions with type hints and a docstring. Keys keep their order, since templates print them.
    Errors are as in `normalize_messages`.
    """
    return [_tool(tool) for tool in _json_items(tools)] or None


def parse_json(value: Any) -> Any:
    """The value of JSON text. Anything else stays as it is."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value, strict=False)
    return value


def short_repr(value: object) -> str:
    text = repr(value[:50] if isinstance(value, str) else value)
    return text if len(text) <= 50 else text[:49] + "…"


def _normalize(message: Any, skip_media: bool) -> list[Message]:
    """One message, after a `tool` message for each `tool_result` block in it."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InputError(f'the message {short_repr(message)} has no "role"')
    if len(message) == 2 and isinstance(message.get("content"), str):  # nearly all, so keep it fast
        return [{"role": message["role"], "content": message["content"]}]
    if not any(key in message for key in ("content", *REASONING_KEYS, *CALL_KEYS)):
        raise InputError(f'the message {short_repr(message)} has no "content"')

    texts, thoughts, calls, results = [], [], [], []
    content = message.get("content")
    if message["role"] == "tool" and _is_json_result(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    for part in _as_list(content):
        kind = part.get("type") if isinstance(part, Mapping) else None
        if kind in ("thinking", "reasoning", "redacted_thinking"):
            thoughts += _as_list(_first(part, (*REASONING_KEYS, "text")))
        elif kind in ("tool_use", "tool_call"):
            calls.append(part)
        elif kind == "tool_result":
            call_id = _first(part, ("tool_use_id", "tool_call_id"))
            result = {"role": "tool", "content": part.get("content"), "tool_call_id": call_id}
            results += _normalize(result, skip_media)
        else:
            texts.append(part)

    normal = {"role": message["role"], "content": _text(texts, skip_media)}
    reasoning = _first(message, REASONING_KEYS)
    if isinstance(reasoning, str | list):  # some data sets have a flag of this name
        thoughts = _as_list(reasoning)
    calls = _json_items(_first(message, CALL_KEYS)) or calls
    optional = {
        "reasoning_content": _text(thoughts, skip_media),
        "tool_calls": [_tool_call(call) for call in calls],
        **{key: _text([message.get(key)], skip_media) for key in LABEL_KEYS},
    }
    normal |= {key: value for key, value in optional.items() if value}
    if results and len(normal) == 2 and not normal["content"]:
        return results
    return [*results, normal | {k: v for k, v in message.items() if k not in MESSAGE_KEYS}]


def _is_json_result(content: Any) -> bool:
    if isinstance(content, list):
        kinds = [part.get("type") if isinstance(part, Mapping) else None for part in content]
        return not any(kind in RESULT_PARTS for kind in kinds)
    return isinstance(content, Mapping)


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


def _tool(tool: Any) -> Tool:
    if callable(tool):
        return _function_schema(tool)
    fields = tool if isinstance(tool, Mapping) else {}
    if fields.get("name") is None and fields.get("type") not in (None, "function"):
        return dict(tool)  # a built-in tool, such as {"type": "code_interpreter"}
    function = parse_json(fields.get("function") or tool)
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'the tool {short_repr(tool)} has no "name"')
    schema = {"parameters" if k in SCHEMA_KEYS else k: v for k, v in function.items()}
    if "parameters" in schema:
        schema["parameters"] = parse_json(schema["parameters"])
    if function is tool:
        kept = {k: v for k, v in schema.items() if k != "type" and v is not None}
        return {"type": "function", "function": kept}
    wrapper = {key: value for key, value in tool.items() if value is not None}
    return ({} if "type" in wrapper else {"type": "function"}) | wrapper | {"function": schema}


def _function_schema(function: Callable[..., Any]) -> Tool:
    from transformers.utils import chat_template_utils as utils

    try:
        return utils.get_json_schema(function)
    except (utils.DocstringParsingException, utils.TypeHintParsingException) as error:
        raise InputError(
            f"a function among the tools has no schema ({first_line(error)})"
        ) from None


def _json_items(value: Any) -> list[Any]:
    """A list or its single item, where the list and each item may be JSON text."""
    return [parse_json(item) for item in _as_list(parse_json(value))]


def _tool_call(call: Any) -> dict[str, Any]:
    """From OpenAI's call, from its `function` alone, or from Anthropic's `tool_use` block."""
    function = parse_json(call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'the tool call {short_repr(call)} has no "name"')
    given = _first(function, ("arguments", "input", "parameters", "args"))
    parsed = parse_json(given)
    arguments = {} if parsed is None else parsed if isinstance(parsed, Mapping) else given
    call_id = _first(call, ("call_id", "id"))
    return {
        "type": "function",
        **({} if call_id is None else {"id": str(call_id)}),
        "function": {"name": function["name"], "arguments": arguments},
    }


def _first(fields: Mapping[str, Any], keys: Iterable[str]) -> Any:
    return next((fields[key] for key in keys if fields.get(key) not in (None, "", [], {})), None)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
