"""Conversations to training examples, one for each recorded answer."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from drafthead.data import stats as causes
from drafthead.data.corpus import Example
from drafthead.data.masks import AnswerEncoder, EncodedAnswer, first_stop, has_reasoning
from drafthead.data.readers.conversations import Conversation
from drafthead.data.stats import DataStats
from drafthead.errors import InputError
from drafthead.models.chat.messages import Messages
from drafthead.models.chat.reasoning import reasoning_format
from drafthead.models.chat.template import ChatTemplateError
from drafthead.models.chat.tokenizer import Chat

CALL_ENDINGS = (">", "}", "]", ")", "`")  # of a tool call that is written out in the content


def chat_for(chat: Chat, conversation: Conversation) -> Chat:
    """`chat` with the record's tools and template variables."""
    chat = chat.with_options(conversation.tools, conversation.chat_template_kwargs)
    question = next((each for each in conversation.messages if each["role"] == "user"), None)
    if question and chat.template.is_rendered(question["content"]):
        raise InputError(
            "The text is already in the model's chat template, which would be applied twice, so "
            "give it as messages, or as input_ids with a loss_mask."
        )
    return chat


def tokenized_examples(
    chat: Chat, conversation: Conversation, limit: int
) -> Iterator[Example | None]:
    """Each run of learned tokens with all before it, or None if it starts at `limit` or later."""
    ids, end = conversation.input_ids or [], 0
    if (largest := max(ids, default=0)) >= len(chat.tokenizer):
        raise InputError(f"The token id {largest} is not in the model's vocabulary.")
    for learned, run in itertools.groupby(conversation.loss_mask or []):
        start, end = max(end, 1), end + len(list(run))  # nothing predicts the first token
        if learned:
            yield (ids[:start], ids[start:end]) if start < limit else None


def has_question(messages: Messages) -> bool:
    return any(each["role"] in ("user", "tool") for each in messages)


@dataclass(frozen=True)
class ExampleBuilder:
    """Builds examples for one model, and counts what it leaves out."""

    chat: Chat
    max_length: int
    max_length_with_reasoning: int
    stats: DataStats
    skip_broken: bool = False

    @contextmanager
    def naming_record(self, place: str) -> Iterator[None]:
        """An `InputError` within is raised with the record's place, or else counted."""
        try:
            yield
        except InputError as error:
            if not self.skip_broken:
                cause = str(error)[0].lower() + str(error)[1:].rstrip(".")
                raise InputError(f"{place}: {cause}; data.skip_broken=true skips it.") from error
            refused = isinstance(error, ChatTemplateError)
            self.stats.skipped[causes.REFUSED if refused else causes.UNUSABLE] += 1

    def build(self, conversations: Iterable[Conversation]) -> Iterator[Example]:
        encoder = None
        for conversation in conversations:
            chat = None
            with self.naming_record(conversation.place):
                if conversation.loss_mask is None:
                    chat = chat_for(self.chat, conversation)
                else:
                    yield from self._from_tokens(conversation)
            if chat is not None:
                if encoder is None or encoder.chat.template != chat.template:
                    encoder = AnswerEncoder(chat)  # which probes the template, so it is reused
                yield from self._from_messages(conversation, encoder)

    def _from_tokens(self, conversation: Conversation) -> Iterator[Example]:
        limit = self.max_length_with_reasoning if reasoning_format(self.chat) else self.max_length
        for example in tokenized_examples(self.chat, conversation, limit - 1):
            if example is None or len(example[1]) < 2:
                self.stats.skipped[causes.TOO_SHORT if example else causes.NO_ROOM] += 1
                continue
            prompt, answer = example
            if len(prompt) + len(answer) > limit:
                self.stats.truncated[causes.AT_LENGTH] += 1
            yield prompt, answer[: limit - len(prompt)]

    def _from_messages(
        self, conversation: Conversation, encoder: AnswerEncoder
    ) -> Iterator[Example]:
        messages = encoder.chat.template.with_supported_calls(conversation.messages)
        skipped = self.stats.skipped
        reasons = reasoning_format(encoder.chat) and any(map(has_reasoning, messages))
        limit = self.max_length_with_reasoning if reasons else self.max_length
        # With no question at all, a system message is the prompt.
        asked, full = messages[0]["role"] == "system" and not has_question(messages), False
        for turn, answer in enumerate(messages):
            if answer["role"] != "assistant":
                asked = asked or has_question([answer])
            elif _is_empty(answer):
                skipped[causes.NO_TEXT] += 1
            elif not asked or full:
                skipped[causes.NO_ROOM if full else causes.BEFORE_QUESTION] += 1
            else:
                with self.naming_record(conversation.place):
                    text = encoder.chat.render(messages[:turn])
                    (prompt,) = encoder.chat.encode_rendered([text], limit)
                    if (room := limit - len(prompt)) < 2 or not prompt:
                        skipped[causes.NO_ROOM if prompt else causes.BEFORE_QUESTION] += 1
                        # Later prompts are longer, unless they drop the reasoning between calls.
                        full = bool(prompt) and messages[turn - 1]["role"] == "user"
                        continue
                    encoded = encoder.encode(messages[:turn], text, answer, room + 1)
                    if _lacks_its_call(answer, messages[turn + 1 : turn + 2]):
                        encoded = encoded._replace(ending=[])
                    if learned := self._fit(encoded, room):
                        yield prompt, learned

    def _fit(self, encoded: EncodedAnswer, room: int) -> list[int] | None:
        """The tokens to learn, if there are enough. A truncated answer gets no stop token."""
        text, stop = encoded.text, first_stop(encoded.text, self.chat.stop_ids)
        answer = text + encoded.ending if stop is None else text[: stop + 1]
        if len(answer) < 2:
            cause = causes.UNSUPPORTED_CALL if encoded.lost_calls else causes.TOO_SHORT
            self.stats.skipped[cause] += 1
            return None
        self.stats.lost_reasoning += encoded.lost_reasoning
        if len(answer) > room:
            self.stats.truncated[causes.AT_LENGTH] += 1
        elif self.chat.decode(text[len(answer) :]).strip():
            self.stats.truncated[causes.AT_STOP] += 1
        elif encoded.lost_calls:
            self.stats.truncated[causes.AT_CALL] += 1
        return answer[:room]


def _is_empty(answer: Mapping[str, Any]) -> bool:
    return not (answer["content"].strip() or answer.get("tool_calls") or has_reasoning(answer))


def _lacks_its_call(answer: Mapping[str, Any], following: Sequence[Mapping[str, Any]]) -> bool:
    """A tool replies to a call that the record left out, so the turn did not stop here."""
    has_call = answer.get("tool_calls") or answer["content"].rstrip().endswith(CALL_ENDINGS)
    return not has_call and any(each["role"] == "tool" for each in following)
