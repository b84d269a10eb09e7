import pytest

from drafthead.models.chat.reasoning import parse_answer, reasoning_format
from tests.helpers import chat_of
from tests.models.chat import templates as t
from tests.models.chat.templates import chat_with

MARKERS = ["<think>", "</think>", "<plan>", "<final>", "<call>"]  # special tokens, all of them


def test_a_model_reasons_only_if_its_template_or_vocabulary_says_so():
    assert reasoning_format(chat_with(t.PLAIN)) is None
    assert reasoning_format(chat_with(t.PLAIN, markers=MARKERS)).end == "</think>"
    assert reasoning_format(chat_with(t.CHANNELS)).begin == "<plan>"


@pytest.mark.parametrize(
    ("template", "answer", "content", "reasoning", "state"),
    [
        (t.AGENT, "<think>\nHm.\n</think>\n\nSo.</s>", "So.", "Hm.", "finished"),
        (t.AGENT, "<think>Hm, and", "", None, "unfinished"),
        (t.AGENT, "<think></think>So.</s>", "So.", None, None),
        (t.AGENT, "<call>look</s>", "<call>look", None, None),
        (t.OPENS_REASONING, "Hm.</think>So", "So", "Hm.", "finished"),
        (t.OPENS_REASONING, "Hm, and", "", None, "unfinished"),
        (t.CHANNELS, "<plan>Hm.<end>[assistant]<final>So.</s>", "So.", "Hm.", "finished"),
        (t.CHANNELS, "<plan>Hm.<end>[assistant]<fi", "", "Hm.", "finished"),
        (t.CHANNELS, "<final>So.</s>", "So.", None, None),
        (t.OTHER_END, "So.<end></s>", "So.", None, None),
    ],
)
def test_an_answer_becomes_the_message_that_a_client_sends_back(
    template, answer, content, reasoning, state
):
    chat = chat_with(template, markers=MARKERS)
    (prompt,), (ids,) = chat.encode_prompts([chat_of("Hi")]), chat.encode_continuations([answer])
    expected = {"role": "assistant", "content": content}
    expected |= {"reasoning_content": reasoning} if reasoning else {}
    assert parse_answer(chat, prompt, ids) == (expected, state)
