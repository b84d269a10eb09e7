"""Messages and tools, from each API's form to the one that templates read."""

import json

import pytest
from transformers.utils import get_json_schema

from drafthead.errors import InputError
from drafthead.models.chat.messages import normalize_messages, normalize_tools

PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "default": None}}}
FUNCTION = {"name": "tides", "description": "High water.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}
NAMED = {"name": "tides", "description": "High water."}
TOOLS = {
    "openai": [TOOL],
    "function alone": [FUNCTION],
    "responses": [{"type": "function", **FUNCTION}],
    "anthropic": [NAMED | {"input_schema": PARAMETERS}],
    "mcp": [NAMED | {"inputSchema": PARAMETERS}],
    "no list": TOOL,
    "tuple": (TOOL,),
    "json": json.dumps([TOOL]),
    "json items": [json.dumps(TOOL)],
    "json parameters": [NAMED | {"parameters": json.dumps(PARAMETERS)}],
}


@pytest.mark.parametrize("tools", TOOLS.values(), ids=TOOLS)
def test_each_form_of_tool_prints_as_openais(tools):
    assert json.dumps(normalize_tools(tools)) == json.dumps([TOOL])


def test_a_tool_in_openais_form_keeps_its_key_order():
    tools = [{"function": dict(reversed(FUNCTION.items())), "type": "function"}, {"type": "web"}]
    assert json.dumps(normalize_tools(tools)) == json.dumps(tools)


def test_no_tools_are_none():
    assert [normalize_tools(tools) for tools in (None, [], "[]")] == [None] * 3


def test_a_python_function_gets_transformers_schema():
    def tides(port: str):
        """High water.

        Args:
            port: Where.
        """

    assert normalize_tools([tides]) == [get_json_schema(tides)]
    with pytest.raises(InputError, match="has no schema"):
        normalize_tools([lambda port: port])


@pytest.mark.parametrize("tools", ["tides", [7], [{"type": "function"}], [{"function": {"a": 1}}]])
def test_a_tool_without_a_name_is_refused(tools):
    with pytest.raises(InputError, match='has no "name"'):
        normalize_tools(tools)


@pytest.mark.parametrize("result", [{"type": "rain"}, [{"type": "cafe"}], [1, 2], {"text": "é"}])
def test_a_structured_tool_result_becomes_json(result):
    (message,) = normalize_messages([{"role": "tool", "content": result}], skip_media=True)
    assert message["content"] == json.dumps(result, ensure_ascii=False)


def test_null_content_and_text_parts_become_strings():
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "assistant", "content": None}, {"role": "tool", "content": parts}]
    assert [message["content"] for message in normalize_messages(messages)] == ["", "a\nb"]


def test_an_image_is_refused_unless_media_is_skipped():
    messages = [{"role": "user", "content": [{"type": "image_url"}, {"type": "text", "text": "a"}]}]
    assert normalize_messages(messages, skip_media=True) == [{"role": "user", "content": "a"}]
    with pytest.raises(InputError, match="is not text"):
        normalize_messages(messages)


def test_unknown_keys_reach_the_template_and_a_second_pass_changes_nothing():
    call = {"id": 1, "function": {"name": "tides", "arguments": "not JSON"}}
    once = normalize_messages([{"role": "assistant", "tool_calls": [call], "tool_plan": "P"}])
    assert once[0]["tool_plan"] == "P"
    assert once[0]["tool_calls"] == [call | {"type": "function", "id": "1"}]
    assert normalize_messages(once) == once
