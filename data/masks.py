"""Where a prompt ends and what is learned after it, for any chat template or none.

A prompt is rendered and encoded as in decoding. Its answer is what the model would have to write
from there. So no mask is searched for in a whole conversation, and it does not matter that a
template has no generation marks, or writes a turn differently once it is an earlier one.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

from drafthead.errors import InputError
from drafthead.models.chat.template import PLACEHOLDER, QUESTION, Messages, message
from drafthead.models.chat.tokenizer import Chat

# How the prompt of a reasoning model ends: "<think>" begins the reasoning, "</think>" rules it out.
REASONING_TAG = re.compile(r"<(/?)([\w:]*think\w*)>(\s*)$")


class Answers:
    """Encodes answers as one model writes them."""

    def __init__(self, chat: Chat) -> None:
        self.chat, self._opened = chat, chat.render(QUESTION)
        self._tag = REASONING_TAG.search(self._opened)
        self._closing = self._closed(QUESTION, PLACEHOLDER).partition(PLACEHOLDER)[2]
        self._trims = f" {PLACEHOLDER} " not in self._closed(QUESTION, f" {PLACEHOLDER} ")
        self._lead = (self._written(QUESTION, self._opened, PLACEHOLDER) or "").partition(
            PLACEHOLDER
        )[0]
        self.ending = self._ending()

    def encode(self, history: Messages, opened: str, content: str) -> list[int]:
        """The ids that follow `opened`, the rendered `history`, up to the turn's `ending`."""
        return self.chat.encode_after(opened, self._text(history, opened, content))

    def _text(self, history: Messages, opened: str, content: str) -> str:
        if self._tag is None:
            return self._as_templated(history, opened, content)
        is_off, name, gap = self._tag.groups()
        begin, end = f"<{name}>", f"</{name}>"
        if is_off:
            reasons = content.lstrip().startswith(begin) and end in content
            content = content.partition(end)[2].lstrip() if reasons else content
            return self._as_templated(history, opened, content)
        if end in content:
            return content.lstrip().removeprefix(begin).removeprefix(gap)
        text = self._as_templated(history, opened, content)
        return text if end in text else f"{gap}{end}{gap * 2}{text}"

    def _as_templated(self, history: Messages, opened: str, content: str) -> str:
        """With what the template puts before an answer, but with nothing that it would take out."""
        # A template that rewrites the history, once it is answered, is given a plain one.
        text = self._written(history, opened, content) or self._written(
            QUESTION, self._opened, content
        )
        if text and "".join(content.split()) in "".join(text.split()):
            return text
        return self._lead + (content.strip() if self._trims else content)

    def _written(self, history: Messages, opened: str, content: str) -> str | None:
        closed = self._closed(history, content)
        if closed.startswith(opened) and closed.endswith(self._closing):
            return closed[len(opened) :].removesuffix(self._closing)
        return None

    def _closed(self, history: Messages, content: str, then: Messages = ()) -> str:
        """Empty where the template refuses."""
        with suppress(InputError):
            return self.chat.render([*history, message("assistant", content), *then], False)
        return ""

    def _ending(self) -> list[int]:
        """What follows an answer's text, up to the stop token."""
        chat = self.chat
        # Some models stop by opening the user's turn.
        onward = self._closed(QUESTION, PLACEHOLDER, [message("user", PLACEHOLDER)]).partition(
            PLACEHOLDER
        )[2]
        for text in (self._closing, onward.partition(PLACEHOLDER)[0]):
            ids = chat.encode_after(PLACEHOLDER, text)
            if (stop := first_stop(ids, chat.stop_ids)) is not None:
                return ids[: stop + 1]
        ids = chat.encode_after(PLACEHOLDER, self._closing)
        # The end of the turn is no stop token here. After it, the template may open another.
        end = first_stop(ids, list(chat.tokenizer.added_tokens_decoder))
        return [*(ids if end is None else ids[: end + 1]), *chat.stop_ids[:1]]


def first_stop(token_ids: Sequence[int], stop_ids: Sequence[int]) -> int | None:
    return next((index for index, token in enumerate(token_ids) if token in stop_ids), None)
