"""The settings under `data`."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from drafthead.data.distill.questions import check_mix
from drafthead.data.readers.conversations import Conversation, read_counting
from drafthead.errors import InputError, require_count, require_flag, require_number


@dataclass(frozen=True)
class DataSettings:
    """See configs/data/default.yaml."""

    path: str | None
    split: str | None
    subset: str | None
    columns: Sequence[str] | None
    skip_broken: bool
    limit: int | None
    regenerate: bool
    conversations: int
    mix: Mapping[str, float]
    follow_ups: float
    sampled: float
    prompt_tokens: int
    document_tokens: int
    answer_tokens: int
    max_length: int
    batch_size: int | None
    seed: int
    cache_dir: str
    encoding: str | None = None

    def __post_init__(self) -> None:
        for name in ("conversations", "prompt_tokens", "document_tokens"):
            require_count(f"data.{name}", getattr(self, name))
        for name in ("limit", "batch_size"):
            if getattr(self, name) is not None:
                require_count(f"data.{name}", getattr(self, name))
        require_count("data.answer_tokens", self.answer_tokens, least=2)
        require_count("data.max_length", self.max_length, least=3)
        require_count("data.seed", self.seed, least=0)
        require_flag("data.regenerate", self.regenerate)
        require_flag("data.skip_broken", self.skip_broken)
        require_number("data.follow_ups", self.follow_ups, most=1, zero=True)
        require_number("data.sampled", self.sampled, most=0.9, zero=True)
        if not self.cache_dir:
            raise InputError("data.cache_dir must name a folder.")
        check_mix(self.mix)

    @property
    def is_generated(self) -> bool:
        """Whether the base model writes the answers."""
        return self.path is None or self.regenerate

    def read(self, counts: Counter[str] | None = None) -> Iterator[Conversation]:
        """The user's conversations. A source that is not there fails at this call."""
        options = (self.split, self.subset, self.columns, self.skip_broken, self.encoding)
        found = read_counting(str(self.path), *options, Counter() if counts is None else counts)
        return itertools.islice(found, self.limit)

    def check_source(self) -> None:
        """So that a missing or unreadable file fails before the model is fetched."""
        if self.path is None:
            return
        if Path(os.path.expanduser(str(self.path))).is_fifo():  # noqa: PTH111 (see list_files)
            raise InputError(f"{self.path} is a pipe, and the data is read twice; save it first.")
        next(self.read())
