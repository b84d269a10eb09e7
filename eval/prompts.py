"""Benchmark prompts: the built-in set, a data set on the Hub, or a user's file."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import as_file, files

from drafthead.data.readers.conversations import Conversation, read_conversations
from drafthead.decoding.decoder import TreeDecoder
from drafthead.errors import InputError, require_count, require_flag
from drafthead.models.distributed import ALONE, Processes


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

    def __post_init__(self) -> None:
        for name in ("limit", "built_in_limit"):
            if getattr(self, name) is not None:
                require_count(f"bench.{name}", getattr(self, name))
        require_count("bench.turns", self.turns)
        require_count("bench.batch_size", self.batch_size)
        require_flag("bench.share_baseline", self.share_baseline)
        require_count("bench.transformers_prompts", self.transformers_prompts, least=0)
        require_count("bench.transformers_tokens", self.transformers_tokens, least=2)


@dataclass(frozen=True)
class Question:
    """One turn of a conversation, ready to be answered."""

    prompt: Conversation  # up to this turn, with the model's own answers to the earlier ones
    ids: list[int]
    seed: int
    conversation: int  # its place in the benchmark, from 0
    turn: int  # from 1


def load_prompts(settings: BenchSettings) -> list[Conversation]:
    """Conversations that hold the user's turns to be asked, and no answers to them."""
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
        chosen = itertools.islice(conversations, limit)
        return [_user_side(found, settings.turns) for found in chosen]


def _user_side(conversation: Conversation, turns: int) -> Conversation:
    roles = [message["role"] for message in conversation.messages]
    if "user" not in roles:
        raise InputError(f"{conversation.place} has no user message to answer.")
    asked = [message for message in conversation.messages if message["role"] == "user"]
    messages = conversation.messages[: roles.index("user")] + asked[:turns]
    return Conversation(messages, conversation.category, conversation.place)


class QuestionSet:
    """The questions of a benchmark, a turn at a time: each turn needs the answers to the last."""

    def __init__(
        self,
        decoder: TreeDecoder,
        prompts: Sequence[Conversation],
        seed: int,
        processes: Processes = ALONE,
    ) -> None:
        self.decoder, self.prompts, self.seed = decoder, prompts, seed
        everyone = [self._ask(number, self._opening(number), 1) for number in range(len(prompts))]
        self.first_turn = everyone[processes.rank :: processes.count]

    def next_turn(self, answered: Sequence[tuple[Question, Sequence[int]]]) -> list[Question]:
        """The next turn of those conversations that have one."""
        following, chat = [], self.decoder.base.chat
        for question, ids in answered:
            number, turn = question.conversation, question.turn
            if later := self.prompts[number].messages[len(self._opening(number)) + turn - 1 :]:
                text = chat.decode(ids[:-1] if ids[-1] in chat.stop_ids else ids)
                reply = {"role": "assistant", "content": text}
                messages = [*question.prompt.messages, reply, later[0]]
                following.append(self._ask(number, messages, turn + 1))
        return following

    def _opening(self, number: int) -> list[dict[str, str]]:
        messages = self.prompts[number].messages
        return messages[: [message["role"] for message in messages].index("user") + 1]

    def _ask(self, number: int, messages: list[dict[str, str]], turn: int) -> Question:
        source = self.prompts[number]
        name = f"The prompt at {source.place}" + f", turn {turn}," * (turn > 1)
        seed = self.seed + (turn - 1) * len(self.prompts) + number
        prompt = Conversation(messages, source.category, source.place)
        return Question(prompt, self.decoder.encode(messages, name), seed, number, turn)
