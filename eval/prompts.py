"""Benchmark prompts: the built-in set, or the first turns of a user's file."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import as_file, files

from drafthead.data.conversations import Conversation, read_conversations
from drafthead.errors import InputError, require_count


@dataclass(frozen=True)
class BenchSettings:
    """See configs/bench/default.yaml."""

    path: str | None
    split: str | None
    subset: str | None
    columns: Sequence[str] | None
    limit: int | None
    built_in_limit: int | None
    batch_size: int
    transformers_prompts: int
    transformers_tokens: int

    def __post_init__(self) -> None:
        for name in ("limit", "built_in_limit"):
            if getattr(self, name) is not None:
                require_count(f"bench.{name}", getattr(self, name))
        require_count("bench.batch_size", self.batch_size)
        require_count("bench.transformers_prompts", self.transformers_prompts, least=0)
        require_count("bench.transformers_tokens", self.transformers_tokens, least=2)


def load_prompts(settings: BenchSettings) -> list[Conversation]:
    limit = settings.limit
    with as_file(files(__package__) / "prompts.jsonl") as built_in:
        if settings.path is None:
            limit = limit or settings.built_in_limit
        conversations = read_conversations(
            built_in if settings.path is None else str(settings.path),
            split=settings.split,
            subset=settings.subset,
            columns=settings.columns,
        )
        return [_first_turn(found) for found in itertools.islice(conversations, limit)]


def _first_turn(conversation: Conversation) -> Conversation:
    roles = [message["role"] for message in conversation.messages]
    if "user" not in roles:
        raise InputError(f"{conversation.place} has no user message to answer.")
    asked = conversation.messages[: roles.index("user") + 1]
    return Conversation(asked, conversation.category, conversation.place)
