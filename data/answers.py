"""Conversations to examples, one for each answer: kept as written, or written again.

An example's prompt is encoded exactly as in decoding, so the loss mask is right for any template.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from drafthead.data.corpus import Example
from drafthead.data.loops import loops
from drafthead.data.writer import Writer
from drafthead.models.chat import Chat, Messages

NO_ROOM = "whose prompt fills data.max_length or the context"
TOO_SHORT = "of fewer than two tokens"
LOOPING = "that loop"


def kept_answers(
    conversations: Iterable[Messages], chat: Chat, max_length: int, skipped: Counter[str]
) -> Iterator[Example]:
    for messages in conversations:
        for turn, message in enumerate(messages):
            if message["role"] != "assistant" or turn == 0 or not message["content"].strip():
                continue
            opened = chat.render(messages[:turn])
            closed = chat.render(messages[: turn + 1], open_answer=False)
            (prompt,) = chat.encode_starts([opened])
            # A template may render a finished turn unlike an open one; the bare text serves then.
            continues = closed.startswith(opened) and closed != opened
            written = closed[len(opened) :] if continues else message["content"]
            answer = _to_first_stop(chat.encode_continuations([written])[0], chat.stop_ids)
            answer = answer[: max(max_length - len(prompt), 0)]
            if len(answer) < 2:
                skipped[NO_ROOM if len(prompt) + 2 > max_length else TOO_SHORT] += 1
            else:
                yield prompt, answer


def _to_first_stop(token_ids: list[int], stop_ids: Sequence[int]) -> list[int]:
    body = list(itertools.takewhile(lambda token: token not in stop_ids, token_ids))
    return body + (token_ids[len(body) : len(body) + 1] or list(stop_ids[:1]))


def answer_all(
    conversations: Sequence[Messages],
    writer: Writer,
    answer_tokens: int,
    max_length: int,
    skipped: Counter[str],
    temperature: float = 0.0,
) -> list[Example | None]:
    """The base model's answer to each, or None where it is of no use."""
    prompts = writer.chat.encode_prompts(conversations)
    budgets = [min(answer_tokens, max_length - len(ids)) if ids else 0 for ids in prompts]
    answers = writer.complete(prompts, budgets, temperature, task="Writing answers")
    examples: list[Example | None] = []
    for prompt, budget, answer in zip(prompts, budgets, answers, strict=True):
        short = NO_ROOM if prompt and budget < 2 else TOO_SHORT
        fault = short if len(answer) < 2 else LOOPING if loops(answer) else None
        examples.append(None if fault else (prompt, answer))
        if fault:
            skipped[fault] += 1
    return examples


def regenerated_answers(
    conversations: Iterable[Messages],
    writer: Writer,
    answer_tokens: int,
    max_length: int,
    skipped: Counter[str],
) -> Iterator[Example]:
    """Turn by turn, so that a later answer follows the base model's own earlier ones."""
    going: list[tuple[Messages, list[Messages]]]  # what has been said, and the turns to come
    going = [([], turns) for turns in map(_turns, conversations) if turns]
    while going:
        asked = [[*history, *turns[0]] for history, turns in going]
        examples = answer_all(asked, writer, answer_tokens, max_length, skipped)
        yield from filter(None, examples)
        going = [
            ([*messages, as_message(example, writer.chat)], turns[1:])
            for messages, (_, turns), example in zip(asked, going, examples, strict=True)
            if example and turns[1:]
        ]


def as_message(example: Example, chat: Chat) -> dict[str, str]:
    return {"role": "assistant", "content": chat.decode(example[1])}


def _turns(messages: Messages) -> list[Messages]:
    """What is said before each answer. With no answers at all, every user message gets one."""
    answered = any(message["role"] == "assistant" for message in messages)
    turns: list[Messages] = []
    said: list[Mapping[str, str]] = []
    for message in messages:
        if message["role"] == "assistant" and _asks(said):
            turns.append(said)
            said = []
            continue
        if message["role"] != "assistant" or not turns:  # an opening greeting is part of a prompt
            said.append(message)
        if message["role"] == "user" and not answered:
            turns.append(said)
            said = []
    return [*turns, said] if _asks(said) else turns


def _asks(messages: Messages) -> bool:
    return any(message["role"] in ("user", "tool") for message in messages)
