import datetime
import re

import pytest

from drafthead import InputError
from tests.helpers import chat_of
from tests.models.chat import templates as t
from tests.models.chat.templates import UNTIDY, chat_with, said, tool_use


@pytest.mark.parametrize("name", ["NO_SYSTEM", "TAKES_TURNS", "DROPS_ROLES"])
def test_a_system_message_without_a_place_opens_the_users(name, caplog):
    chat = chat_with(t.ALL[name])
    for _ in range(2):
        assert chat.render(said("s:Rule.", "u:Hi")) == "<s>[user]Rule.\n\nHi</s>\n[assistant]"
    (warning,) = caplog.messages
    assert "no place for opening system messages" in warning


def test_a_conversation_that_the_template_takes_is_left_as_it_is(caplog):
    with_call = said("u:Rain?", "a:", "t:Dry")
    with_call[1]["tool_calls"] = [{"function": {"name": "look", "arguments": {}}}]
    for template, messages in ((t.PLAIN, said(*UNTIDY)), (t.NEEDS_CALLS, with_call)):
        chat = chat_with(template)
        assert chat.encode_prompts([messages])[0] == chat.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
    assert not caplog.messages


def test_options_reach_the_template_and_leave_the_original_alone():
    chat = chat_with(t.AGENT)
    quiet = chat.with_options(t.TOOLS, {"enable_thinking": False})
    plain = "[user]Hi</s>[assistant]"
    assert quiet.render(chat_of("Hi")) == f"[tool]look{plain}<think></think>"
    assert (
        quiet.with_options(None, {"enable_thinking": True}).render(chat_of("Hi"))
        == f"[tool]look{plain}"
    )
    assert chat.render(chat_of("Hi")) == plain


@pytest.mark.parametrize(
    ("tools", "kwargs", "cause"),
    [
        (None, False, "must map"),
        (None, {"tokenize": True}, "cannot set tokenize"),
        (None, {"chat_template": "{{ 1 }}"}, "cannot set chat_template"),
        (None, {"today": "Monday"}, "today must be a date"),
        ({"name": "look"}, None, "tools must be a list"),
    ],
)
def test_a_bad_option_is_refused_by_name(tools, kwargs, cause):
    with pytest.raises(InputError, match=cause):
        chat_with(t.AGENT).with_options(tools, kwargs)


def test_tools_that_the_template_ignores_get_a_warning(caplog):
    chat_with(t.PLAIN).with_options(t.TOOLS).render(chat_of("Hi"))
    assert "ignores tools" in caplog.text


@pytest.mark.parametrize(
    ("template", "messages", "text", "warning"),
    [
        (t.SHORT_IDS, tool_use(), r"look\w{9}</s>\n\[tool\]Dry", "call ids"),
        (t.TEXT_ARGUMENTS, tool_use(), r'look\{"at": 1\}</s>\n\[tool\]Dry', "as JSON"),
        (t.CHANNELS, tool_use("Wait.", reasoning_content="Hm."), "<plan>Hm.*look<call>", "between"),
        (t.ONE_CALL, tool_use(calls=2), r"(?s)look.*\[tool\]Dry.*look", "one after another"),
        (
            t.with_calls("1", "true"),
            tool_use("Wait."),
            r"Wait.</s>\n\[user\]Dry",
            "some tool calls",
        ),
        (t.DESCRIBES, tool_use(), r"\[assistant\]</s>\n\[tool\]Dry", "no place for tool_calls"),
        (t.DROPS_ROLES, tool_use("Wait."), r"Wait.</s>\n\[user\]Dry", "no place for tool"),
    ],
    ids=[
        "ids",
        "arguments",
        "preamble",
        "parallel calls",
        "refused calls",
        "dropped calls",
        "no tool role",
    ],
)
def test_tool_use_that_the_template_cannot_take_is_adapted(
    template, messages, text, warning, caplog
):
    assert re.search(text, chat_with(template).render(messages[:3]))
    assert warning in caplog.text


def test_the_date_is_todays_unless_it_is_given():
    chat = chat_with(t.DATED)
    assert chat.template.date == datetime.date.today().isoformat()
    fixed = chat.with_options(None, {"today": datetime.date(2001, 2, 3)})
    assert fixed.template.date == "2001-02-03"
    assert fixed.render(chat_of("Hi")) == "<s>03 Feb 2001[user]Hi</s>\n[assistant]"
    assert chat_with(t.PLAIN).template.date is None


@pytest.mark.parametrize("text", ["ab", "ab" * 5000, "<end>" * 5000, "\n\n" * 5000 + "a"], ids=len)
def test_a_limit_gives_the_start_of_the_whole_texts_ids(text):
    chat = chat_with(t.PLAIN)
    (whole,), (start,) = (chat.encode_prompts([chat_of(text)], limit) for limit in (None, 50))
    assert start == whole[: max(len(start), 50)]
