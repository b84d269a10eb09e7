"""Putting a conversation through a chat template, which may not take it as it is.

Templates differ in which roles they know and in what order. Some raise, and some leave a message
out without a word, so each is asked with small conversations what it keeps.
"""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from drafthead.errors import InputError, first_line

log = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, str]]
SEPARATOR = "\n\n"  # between joined messages, and between all for a model with no template
MARK = "DRAFTHEAD0TEXT"  # stands for a message's text, to find where a template puts it


def message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


ASKED = [message("user", "Why?")]
ANSWERED = [*ASKED, message("assistant", "So.")]
PROBES = {
    "opening system": [message("system", MARK), *ASKED],
    "later system": [
        message("system", f"{MARK}?"),
        *ANSWERED,
        message("system", f"{MARK}!"),
        *ASKED,
    ],
    "tool": [*ASKED, message("assistant", ""), message("tool", MARK)],
}


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self._told = tokenizer, set[str]()

    def render(self, messages: Messages, open_answer: bool) -> str:
        """What the template has no place for becomes part of the user's message."""
        if any(each.get("tool_calls") for each in messages):  # written for this very template
            return self._apply(messages, open_answer)
        kinds = {_kind(index, each["role"]) for index, each in enumerate(messages)}
        if lost := self._lost & kinds:
            self._tell(f"has no place for {' or '.join(sorted(lost))} messages")
        try:
            return self._apply(_alternating(messages, lost) if lost else messages, open_answer)
        except InputError:
            with suppress(InputError):
                plain = _alternating(messages, lost | {"later system", "tool"})
                text = self._apply(plain, open_answer)
                self._tell("wants the user and the assistant to take turns")
                return text
            raise

    @cached_property
    def _lost(self) -> set[str]:
        return {kind for kind, probe in PROBES.items() if not self._keeps(probe, self._wants_parts)}

    @cached_property
    def _wants_parts(self) -> bool:
        """The template of a model that also sees images may read only lists of parts."""
        probe = [message("user", MARK)]
        return not self._keeps(probe, False) and self._keeps(probe, True)

    def _keeps(self, probe: Messages, in_parts: bool) -> bool:
        with suppress(InputError):
            text = _applied(self.tokenizer, probe, True, in_parts).upper()  # some change the case
            return all(each["content"] in text for each in probe if MARK in each["content"])
        return False

    def _apply(self, messages: Messages, open_answer: bool) -> str:
        return _applied(self.tokenizer, messages, open_answer, self._wants_parts)

    def _tell(self, why: str) -> None:
        if why not in self._told:
            self._told.add(why)
            log.warning("The chat template %s, so some messages are joined.", why)


def _applied(tokenizer: Any, messages: Messages, open_answer: bool, in_parts: bool) -> str:
    given: list[Any] = list(messages)
    if in_parts:
        given = [{**each, "content": [{"type": "text", "text": each["content"]}]} for each in given]
    try:
        return tokenizer.apply_chat_template(
            given, add_generation_prompt=open_answer, tokenize=False
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise InputError(
            f"The model's chat template refuses a conversation: {first_line(error)}."
        ) from error


def _kind(index: int, role: str) -> str:
    return f"{'later' if index else 'opening'} system" if role == "system" else role


def _alternating(messages: Messages, as_user: set[str]) -> Messages:
    """The same text, with the user first and no role twice in a row."""
    joined: list[dict[str, str]] = []
    for index, each in enumerate(messages):
        role = "user" if _kind(index, each["role"]) in as_user else each["role"]
        if role == "assistant" and not each["content"].strip():  # it only called a tool
            continue
        if role == "assistant" and all(earlier["role"] == "system" for earlier in joined):
            joined.append(message("user", ""))
        if joined and joined[-1]["role"] == role:
            texts = filter(None, (joined[-1]["content"], each["content"]))
            joined[-1]["content"] = SEPARATOR.join(texts)
        else:
            joined.append(message(role, each["content"]))
    return joined
