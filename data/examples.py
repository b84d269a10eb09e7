"""Conversations to examples, one for each answer: kept as written, or written again."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from drafthead.data.corpus import Example
from drafthead.data.distill.generator import TextGenerator
from drafthead.data.distill.repetition import loops
from drafthead.data.masks import Answers, first_stop
from drafthead.data.readers.conversations import Conversation
from drafthead.errors import InputError
from drafthead.models.chat.template import Messages, message
from drafthead.models.chat.tokenizer import Chat

# Why an answer is skipped
NO_ROOM = "whose prompt fills data.max_length or the context"
TOO_SHORT = "of fewer than two tokens"
LOOPING = "that loop"
NO_TEXT = "with no text"
UNASKED = "that come before any question"
REFUSED = "whose prompt the chat template refuses"
# Why one is truncated
AT_LENGTH = "at data.max_length or the context"
AT_BUDGET = "at data.answer_tokens"
AT_STOP = "at a stop token in their text"


@dataclass
class Tally:
    """What became of the records and their answers, each by cause."""

    records: Counter[str] = field(default_factory=Counter)
    skipped: Counter[str] = field(default_factory=Counter)
    truncated: Counter[str] = field(default_factory=Counter)


def listed(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {cause}" for cause, count in counts.items())


@dataclass(frozen=True)
class Examples:
    """Makes them for one model and length limit, and counts what it leaves out."""

    chat: Chat
    max_length: int
    tally: Tally
    skip_refused: bool = False

    def kept(self, conversations: Iterable[Conversation]) -> Iterator[Example]:
        answers = Answers(self.chat)
        for conversation in conversations:
            yield from self._kept(conversation, answers)

    def _kept(self, conversation: Conversation, answers: Answers) -> Iterator[Example]:
        messages, skipped = conversation.messages, self.tally.skipped
        # With no question at all, a system message is the prompt.
        asked, full = messages[0]["role"] == "system" and not _asks(messages), False
        for turn, said in enumerate(messages):
            if said["role"] != "assistant":
                asked = asked or _asks([said])
            elif not said["content"].strip():
                skipped[NO_TEXT] += 1
            elif not asked or full:
                skipped[NO_ROOM if full else UNASKED] += 1
            elif (opened := self._rendered(messages[:turn], conversation.place)) is not None:
                (prompt,) = self.chat.encode_rendered([opened])
                if (room := self.max_length - len(prompt)) < 2:
                    skipped[NO_ROOM] += 1
                    # Later prompts are longer, unless they drop the reasoning between tool calls.
                    full = messages[turn - 1]["role"] == "user"
                    continue
                # Where a tool replies, the answer went on with a call, and did not stop here.
                calls = any(later["role"] == "tool" for later in messages[turn + 1 : turn + 2])
                text = answers.encode(messages[:turn], opened, said["content"])
                answer, cut = self._fitted(text, [] if calls else answers.ending, room)
                if len(answer) < 2 or not prompt:
                    skipped[TOO_SHORT if prompt else UNASKED] += 1
                    continue
                self.tally.truncated.update(cut)
                yield prompt, answer

    def _fitted(self, text: list[int], ending: list[int], room: int) -> tuple[list[int], list[str]]:
        """The answer, and why it was cut if it was. A cut one gets no stop token."""
        stop = first_stop(text, self.chat.stop_ids)
        answer = text + ending if stop is None else text[: stop + 1]
        if len(answer) > room:
            return answer[:room], [AT_LENGTH]
        return answer, [AT_STOP] if self.chat.decode(text[len(answer) :]).strip() else []

    def _rendered(self, messages: Messages, place: str) -> str | None:
        try:
            return self.chat.render(messages)
        except InputError as error:
            if not self.skip_refused:
                cause = str(error).removeprefix("The ").rstrip(".")
                raise InputError(
                    f"{place}: the {cause}; data.skip_broken=true skips it."
                ) from error
            self.tally.skipped[REFUSED] += 1
            return None

    def written(
        self, opened: Sequence[str], writer: TextGenerator, tokens: int, temperature: float = 0.0
    ) -> list[Example | None]:
        """The base model's answer to each rendered prompt, or None where it is of no use."""
        prompts = self.chat.encode_rendered(opened)
        budgets = [min(tokens, self.max_length - len(ids)) if ids else 0 for ids in prompts]
        answers = writer.complete(prompts, budgets, temperature, task="Writing answers")
        examples: list[Example | None] = []
        for prompt, budget, answer in zip(prompts, budgets, answers, strict=True):
            short = NO_ROOM if prompt and budget < 2 else TOO_SHORT
            fault = short if len(answer) < 2 else LOOPING if loops(answer) else None
            examples.append(None if fault else (prompt, answer))
            if fault:
                self.tally.skipped[fault] += 1
            elif answer[-1] not in self.chat.stop_ids:
                self.tally.truncated[AT_BUDGET if budget == tokens else AT_LENGTH] += 1
        return examples

    def regenerated(
        self, conversations: Iterable[Conversation], writer: TextGenerator, tokens: int
    ) -> Iterator[Example]:
        """Turn by turn, so that a later answer follows the base model's own earlier ones."""
        going: list[tuple[str, Messages, list[Messages]]]  # a place, its history, the turns to come
        going = [(each.place, [], _turns(each.messages)) for each in conversations]
        while going:
            asked = [
                (opened, place, said, turns[1:])
                for place, history, turns in going
                if turns
                and (opened := self._rendered(said := [*history, *turns[0]], place)) is not None
            ]
            examples = self.written([opened for opened, *_ in asked], writer, tokens)
            yield from filter(None, examples)
            going = [
                (place, [*said, as_message(example, self.chat)], turns)
                for (_, place, said, turns), example in zip(asked, examples, strict=True)
                if example and turns
            ]


def as_message(example: Example, chat: Chat) -> dict[str, str]:
    return message("assistant", chat.decode(example[1]))


def _turns(messages: Messages) -> list[Messages]:
    """What is said before each answer. With no answers at all, every user message gets one."""
    answered = any(each["role"] == "assistant" for each in messages)
    turns: list[Messages] = []
    said: list[Mapping[str, str]] = []
    for each in messages:
        if each["role"] == "assistant" and _asks(said):
            turns.append(said)
            said = []
            continue
        if each["role"] != "assistant" or not turns:  # an opening greeting is part of a prompt
            said.append(each)
        if each["role"] == "user" and not answered:
            turns.append(said)
            said = []
    return [*turns, said] if _asks(said) else turns


def _asks(messages: Messages) -> bool:
    return any(each["role"] in ("user", "tool") for each in messages)
