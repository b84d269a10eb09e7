"""The assistant's side of self-distillation: the base model answers prompts."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from drafthead.data import stats as causes
from drafthead.data.corpus import Example
from drafthead.data.distill.generator import TextGenerator
from drafthead.data.distill.repetition import loops
from drafthead.data.examples import ExampleBuilder, chat_for, has_question, tokenized_examples
from drafthead.data.readers.conversations import Conversation
from drafthead.models.chat.images import ImageChat
from drafthead.models.chat.messages import Messages
from drafthead.models.chat.reasoning import parse_answer, reasoning_format
from drafthead.models.chat.tokenizer import Chat

OPENING_TOKENS = 32


@dataclass
class Turn:
    """The messages that lead up to one answer."""

    messages: list[Mapping[str, Any]] = field(default_factory=list)
    # The recorded answer, if a tool replies to it. The reply fits no other call.
    recorded_call: Mapping[str, Any] | None = None


class Pending(NamedTuple):
    """A conversation that has turns left to answer."""

    chat: Chat
    place: str
    history: Messages
    turns: list[Turn]


@dataclass(frozen=True)
class AnswerWriter:
    """Writes `answer_tokens` of each answer, and `reasoning_tokens` more of one that reasons."""

    generator: TextGenerator
    builder: ExampleBuilder
    answer_tokens: int
    reasoning_tokens: int = 0
    thinking_modes: Sequence[Mapping[str, Any]] | None = None

    @cached_property
    def _chats(self) -> list[Chat]:
        chat, modes = self.builder.chat, self.thinking_modes
        return [chat.with_options(None, mode) for mode in modes] if modes else [chat]

    def chat(self, conversation: int) -> Chat:
        """With the thinking mode of that conversation. The modes take equal shares."""
        return self._chats[conversation % len(self._chats)]

    def encode(self, rendered: Sequence[str]) -> list[list[int]]:
        """All at once, since a tokenizer then uses every core."""
        return self.builder.chat.encode_rendered(rendered, self.builder.max_length)

    def answer(
        self, prompts: Sequence[Sequence[int]], temperature: float = 0.0
    ) -> list[Example | None]:
        """An example for each prompt, or None where the answer is of no use."""
        chat, stats, max_length = self.builder.chat, self.builder.stats, self.builder.max_length
        budgets = [min(self.answer_tokens, max_length - len(ids)) if ids else 0 for ids in prompts]
        answers = self.generator.complete(prompts, budgets, temperature, "Writing answers")
        cuts = [causes.AT_BUDGET if n == self.answer_tokens else causes.AT_LENGTH for n in budgets]

        # A second pass, so that only the answers that reason hold a long KV cache
        reasons = [*map(self._reasons, prompts, answers)]
        longer = [i for i, answer in enumerate(answers) if reasons[i] and self._needs_more(answer)]
        texts = [[*prompts[i], *answers[i]] for i in longer]
        limit = self.builder.max_length_with_reasoning
        extras = [min(self.reasoning_tokens, limit - len(text)) for text in texts]
        rests = self.generator.complete(texts, extras, temperature, "Writing reasoning")
        for i, extra, rest in zip(longer, extras, rests, strict=True):
            answers[i] = answers[i] + rest
            cuts[i] = (
                causes.AT_REASONING_BUDGET if extra == self.reasoning_tokens else causes.AT_LENGTH
            )

        examples: list[Example | None] = []
        for prompt, budget, answer, cut, began in zip(
            prompts, budgets, answers, cuts, reasons, strict=True
        ):
            reasoning = parse_answer(chat, prompt, answer).reasoning if began else None
            stats.began_reasoning += reasoning is not None
            stats.finished_reasoning += reasoning == "finished"
            too_short = causes.NO_ROOM if prompt and budget < 2 else causes.TOO_SHORT
            fault = too_short if len(answer) < 2 else causes.LOOPING if loops(answer) else None
            examples.append(None if fault else (prompt, answer))
            if fault:
                stats.skipped[fault] += 1
            elif answer[-1] not in chat.stop_ids:
                stats.truncated[cut] += 1
        return examples

    def _reasons(self, prompt: Sequence[int], answer: Sequence[int]) -> bool:
        """The answer's first tokens show it, so only those are decoded."""
        chat = self.builder.chat
        if not answer or reasoning_format(chat) is None:
            return False
        return parse_answer(chat, prompt, answer[:OPENING_TOKENS]).reasoning is not None

    def _needs_more(self, answer: Sequence[int]) -> bool:
        is_cut = answer[-1] not in self.builder.chat.stop_ids
        return bool(self.reasoning_tokens) and is_cut and not loops(answer)

    def regenerate(self, conversations: Iterable[Conversation]) -> Iterator[Example]:
        """Turn by turn, so that a later answer follows the base model's own earlier ones."""
        builder, pending, tokenized = self.builder, list[Pending](), list[Sequence[int]]()
        for number, conversation in enumerate(conversations):
            with builder.naming_record(conversation.place):
                if not conversation.messages:
                    found = [*tokenized_examples(builder.chat, conversation, builder.max_length)]
                    tokenized += [example[0] for example in found if example]
                    builder.stats.skipped.update(causes.NO_ROOM for each in found if not each)
                elif turns := _split_turns(conversation.messages):
                    chat = chat_for(self.chat(number), conversation)
                    pending.append(Pending(chat, conversation.place, [], turns))
        yield from filter(None, self.answer(tokenized))

        while pending:
            asked, texts = [], []
            for each in pending:
                with builder.naming_record(each.place):
                    text = each.chat.render([*each.history, *each.turns[0].messages])
                    if isinstance(each.chat, ImageChat):
                        self.encode([text])  # an unknown image is this record's fault
                    texts.append(text)
                    asked.append(each)
            pending = []
            for each, example in zip(asked, self.answer(self.encode(texts)), strict=True):
                if example is None:
                    continue
                yield example
                turn, *later = each.turns
                if later:
                    reply = turn.recorded_call or parse_answer(each.chat, *example).message
                    history = [*each.history, *turn.messages, reply]
                    pending.append(each._replace(history=history, turns=later))


def _split_turns(messages: Messages) -> list[Turn]:
    """In a conversation with no answers at all, every user message gets one."""
    answered = any(each["role"] == "assistant" for each in messages)
    turns = [Turn()]
    for index, each in enumerate(messages):
        role, current = each["role"], turns[-1]
        if role == "tool" and len(turns) > 1 and messages[index - 1]["role"] == "assistant":
            turns[-2].recorded_call = messages[index - 1]
        ends_turn = role == "assistant" and has_question(current.messages)
        # An opening greeting is part of the first prompt.
        if role != "assistant" or (len(turns) == 1 and not ends_turn):
            current.messages.append(each)
        if ends_turn or (role == "user" and not answered):
            turns.append(Turn())
    return turns if has_question(turns[-1].messages) else turns[:-1]
