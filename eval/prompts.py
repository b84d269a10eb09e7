"""Benchmark prompts: the built-in set, a data set on the Hub, or a user's file."""

import itertools
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from importlib.resources import as_file, files
from typing import Any

from drafthead.data.examples import chat_for, tokenized_examples
from drafthead.data.readers.conversations import Conversation, read_conversations
from drafthead.decoding.decoder import TreeDecoder
from drafthead.errors import InputError, require_count, require_flag
from drafthead.models.chat.messages import Messages, message
from drafthead.models.chat.reasoning import parse_answer
from drafthead.models.chat.template import DATE_KEY
from drafthead.models.distributed import ALONE, Processes

log = logging.getLogger(__name__)

PROMPT = "{prompt}"  # in an instruction; other braces, as in LaTeX, stay text


@dataclass(frozen=True)
class BenchSettings:
    """See configs/bench/default.yaml."""

    path: str | None
    split: str | None
    subset: str | None
    columns: Sequence[str] | None
    limit: int | None
    built_in_limit: int | None
    turns: int
    batch_size: int
    share_baseline: bool
    transformers_prompts: int
    transformers_tokens: int
    encoding: str | None = None
    instruction: bool | str | None = False
    usual_instruction: str | None = None
    category: str | None = None

    def __post_init__(self) -> None:
        for name in ("limit", "built_in_limit"):
            if getattr(self, name) is not None:
                require_count(f"bench.{name}", getattr(self, name))
        require_count("bench.turns", self.turns)
        require_count("bench.batch_size", self.batch_size)
        require_flag("bench.share_baseline", self.share_baseline)
        require_count("bench.transformers_prompts", self.transformers_prompts, least=0)
        require_count("bench.transformers_tokens", self.transformers_tokens, least=2)
        if (text := self.added_instruction) is not None and PROMPT not in str(text):
            raise InputError(
                f"bench.instruction must be true, false or a text with {PROMPT}, not {text!r}."
            )

    @property
    def added_instruction(self) -> str | None:
        if isinstance(self.instruction, bool):
            return self.usual_instruction if self.instruction else None
        return self.instruction


@dataclass(frozen=True)
class Question:
    """One turn of a conversation, ready to be answered."""

    prompt: Conversation  # up to this turn, with the model's own answers to the earlier ones
    ids: list[int]
    seed: int
    conversation: int  # its index in the benchmark, from 0
    turn: int  # from 1


def load_prompts(settings: BenchSettings) -> list[Conversation]:
    """Conversations that hold the turns to be asked, and no answers but the calls of tools."""
    limit = settings.limit
    with as_file(files(__package__) / "prompts.jsonl") as built_in:
        if settings.path is None:
            limit = limit or settings.built_in_limit
        conversations = read_conversations(
            built_in if settings.path is None else str(settings.path),
            split=settings.split,
            subset=settings.subset,
            columns=settings.columns,
            encoding=None if settings.path is None else settings.encoding,
        )
        chosen = itertools.islice(_of_category(conversations, settings.category), limit)
        prompts = [_asking_side(found, settings.turns) for found in chosen]
    if settings.added_instruction is not None:
        return [_with_instruction(each, str(settings.added_instruction)) for each in prompts]
    if settings.instruction:
        log.warning("This benchmark has no usual instruction, so none is added.")
    return prompts


def _of_category(found: Iterable[Conversation], category: str | None) -> Iterator[Conversation]:
    seen = set()
    for conversation in found:
        seen.add(conversation.category)
        if category is None or conversation.category == str(category):
            yield conversation
    if category is not None and str(category) not in seen:
        known = ", ".join(sorted(filter(None, seen))[:20]) or "none"
        raise InputError(f"No prompt has bench.category={category}; the categories are: {known}.")


def _with_instruction(conversation: Conversation, instruction: str) -> Conversation:
    """It goes around the user's first message."""
    if not (messages := list(conversation.messages)):
        raise InputError(f"{conversation.place} is pre-tokenized, so leave out bench.instruction.")
    first = [each["role"] for each in messages].index("user")
    text = instruction.replace(PROMPT, messages[first]["content"])
    messages[first] = messages[first] | {"content": text}
    return replace(conversation, messages=messages)


def _asking_side(conversation: Conversation, turns: int) -> Conversation:
    if not conversation.messages:  # pre-tokenized
        return conversation
    roles = [each["role"] for each in conversation.messages]
    if "user" not in roles:
        raise InputError(f"{conversation.place} has no user message to answer.")
    first = roles.index("user")
    messages = conversation.messages[:first]
    for each, following in zip(
        conversation.messages[first:], [*roles[first + 1 :], None], strict=True
    ):
        is_call = each["role"] == "assistant" and following == "tool"
        is_result = each["role"] == "tool" and messages[-1]["role"] != "user"
        if each["role"] == "user" or is_call or is_result:
            messages.append(each)
    reference = conversation.reference
    if reference is None and roles[first + 1 : first + 2] == ["assistant"]:
        reference = conversation.messages[first + 1]["content"]
    messages = messages[: _turn_ends(messages)[:turns][-1]]
    return replace(conversation, messages=messages, reference=reference)


def with_date(prompts: Sequence[Conversation], date: str | None) -> Sequence[Conversation]:
    """Fix the date that the chat template writes, in the records that name none."""
    if date is None:
        return prompts
    return [
        replace(each, chat_template_kwargs={DATE_KEY: date, **(each.chat_template_kwargs or {})})
        for each in prompts
    ]


def count_turns(prompts: Sequence[Conversation]) -> int:
    return sum(max(len(_turn_ends(conversation.messages)), 1) for conversation in prompts)


def _turn_ends(messages: Messages) -> list[int]:
    """The length of each prompt. One ends with a user's message, or with a call's last result."""
    ends: list[int] = []
    for length, each in enumerate(messages, 1):
        if each["role"] == "tool" and ends and messages[length - 2]["role"] == "tool":
            ends[-1] = length
        elif each["role"] == "user" or (each["role"] == "tool" and ends):
            ends.append(length)
    return ends


class QuestionSet:
    """A benchmark's questions, a turn at a time, since each turn needs the previous answers.

    A conversation ends at a prompt that leaves no room for an answer in the model's context.
    """

    def __init__(
        self,
        decoder: TreeDecoder,
        prompts: Sequence[Conversation],
        seed: int,
        processes: Processes = ALONE,
    ) -> None:
        self.decoder, self.prompts, self.seed = decoder, prompts, seed
        questions = []
        for number, conversation in enumerate(prompts):
            end = min(_turn_ends(conversation.messages), default=0)
            questions += self._ask(number, conversation.messages[:end], turn=1)
        if prompts and not questions:
            raise InputError(
                f"The prompt at {prompts[0].place} leaves no room for an answer in the model's "
                f"context of {decoder.base.model.context_length} tokens, and no other one does."
            )
        self.first_turn = questions[processes.rank :: processes.count]

    def next_turn(self, answered: Sequence[tuple[Question, Sequence[int]]]) -> list[Question]:
        """The next turn of those conversations that have one."""
        questions = []
        for question, answer in answered:
            number, turn = question.conversation, question.turn
            messages = self.prompts[number].messages
            if turn < len(ends := _turn_ends(messages)):
                added = messages[ends[turn - 1] : ends[turn]]
                if added[0]["role"] != "assistant":  # a tool's result fits only its recorded call
                    added.insert(
                        0, parse_answer(self.decoder.base.chat, question.ids, answer).message
                    )
                questions += self._ask(number, [*question.prompt.messages, *added], turn + 1)
        return questions

    def _ask(self, number: int, messages: list[dict[str, Any]], turn: int) -> list[Question]:
        """The question, or none if it is too long."""
        prompt, base = replace(self.prompts[number], messages=messages), self.decoder.base
        name = f"The prompt at {prompt.place}" + f", turn {turn}," * (turn > 1)
        context = base.model.context_length
        try:
            if messages:
                (ids,) = chat_for(base.chat, prompt).encode_prompts([messages], context)
            else:  # the tokens before the first learned one
                examples = tokenized_examples(base.chat, prompt, sys.maxsize)
                ids = list((next(examples, None) or [prompt.input_ids or []])[0])
                prompt = replace(prompt, messages=[message("user", base.chat.decode(ids))])
        except InputError as error:
            raise InputError(f"{prompt.place}: {str(error)[0].lower()}{str(error)[1:]}") from error
        if len(ids) >= context:
            log.warning("%s fills the model's context of %d tokens, and is skipped.", name, context)
            return []
        seed = self.seed + (turn - 1) * len(self.prompts) + number
        return [Question(prompt, self.decoder.encode(ids, name), seed, number, turn)]
