"""How a model marks its reasoning, and parsing its answer into a message as a server would."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from drafthead.models.chat.messages import message
from drafthead.models.chat.template import MARKER, PLACEHOLDER, QUESTION, ChatTemplateError
from drafthead.models.chat.tokenizer import TAIL, Chat

END_TAG = re.compile(r"</[\w:]*think\w*>|\[/THINK\]")


@dataclass(frozen=True)
class ReasoningFormat:
    begin: str  # such as "<think>", or gpt-oss's "<|channel|>analysis<|message|>"
    end: str
    answer: str = ""  # what opens the final answer, if anything does
    in_template: bool = True  # False if only the vocabulary has the markers

    def state(self, prompt: str) -> Literal["open", "closed"] | None:
        """Whether the prompt begins the reasoning, rules it out, or leaves it to the model."""
        tail = prompt[-TAIL:].rstrip()
        if tail.endswith(self.begin):
            return "open"
        return "closed" if tail.endswith(self.end) else None


def reasoning_format(chat: Chat) -> ReasoningFormat | None:
    """None for a model that does not reason."""
    return chat.template.probe("reasoning", lambda: _find_format(chat))


def _find_format(chat: Chat) -> ReasoningFormat | None:
    source = chat.template.source
    if not END_TAG.search(source) and (found := _format_of_field(chat)):
        return found
    if end := END_TAG.search(" ".join([source, *chat.tokenizer.get_added_vocab()])):
        return ReasoningFormat(end[0].replace("/", ""), end[0], in_template=end[0] in source)
    return None


def _format_of_field(chat: Chat) -> ReasoningFormat | None:
    """The markers that the template writes around `reasoning_content`."""
    chat, thought = chat.with_options(None, {"enable_thinking": True}), f"{PLACEHOLDER}1"
    answer = message("assistant", f"{PLACEHOLDER}2")
    with suppress(ChatTemplateError):
        prompt, plain = chat.render(QUESTION), chat.render([*QUESTION, answer], False)
        text = chat.render([*QUESTION, answer | {"reasoning_content": thought}], False)
        before, _, after = text.partition(thought)
        if (end := MARKER.search(after)) and (markers := MARKER.findall(before)):
            begin = _after_prompt(before, prompt).strip() or markers[-1]
            opening = _after_prompt(plain.partition(answer["content"])[0], prompt)
            return ReasoningFormat(begin, end[0], opening.rpartition(end[0])[2].strip())
    return None


def _after_prompt(text: str, prompt: str) -> str:
    return text[len(os.path.commonprefix([text, prompt])) :]  # noqa: RUF071 (these are no paths)


class ParsedAnswer(NamedTuple):
    message: dict[str, Any]  # what a chat client sends back in the next turn
    reasoning: Literal["finished", "unfinished"] | None


def parse_answer(chat: Chat, prompt_ids: Sequence[int], answer_ids: Sequence[int]) -> ParsedAnswer:
    """Finished reasoning goes to `reasoning_content`. Unfinished reasoning leaves no content."""
    closing = chat.template.probe("closing", lambda: _closing_marker(chat))
    text, markers = _decode(chat, answer_ids).removesuffix(closing), reasoning_format(chat)
    if markers is None:
        return ParsedAnswer(message("assistant", text), None)
    is_open = markers.state(_decode(chat, prompt_ids[-TAIL:])) == "open"
    if not is_open and not text.lstrip().startswith(markers.begin):
        content = text.rpartition(markers.answer)[2] if markers.answer else text
        return ParsedAnswer(message("assistant", content), None)

    reasoning, end, content = text.lstrip().removeprefix(markers.begin).partition(markers.end)
    if not end:
        return ParsedAnswer(message("assistant", ""), "unfinished")
    if markers.answer:
        content = content.partition(markers.answer)[2]
    if not reasoning.strip():
        return ParsedAnswer(message("assistant", content.lstrip()), None)
    parsed = message("assistant", content.lstrip(), reasoning_content=reasoning.strip())
    return ParsedAnswer(parsed, "finished")


def _closing_marker(chat: Chat) -> str:
    """What the template itself writes after an answer. It need not be a stop token."""
    with suppress(ChatTemplateError):
        text = chat.render([*QUESTION, message("assistant", PLACEHOLDER)], False)
        if found := MARKER.match(text.partition(PLACEHOLDER)[2]):
            return found[0]
    return ""


def _decode(chat: Chat, token_ids: Sequence[int]) -> str:
    """With the special tokens that are markup, such as those around a tool call."""
    tokenizer = chat.tokenizer
    hidden = {getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk")}
    hidden.update(chat.stop_ids)
    return tokenizer.decode([token for token in token_ids if token not in hidden])
