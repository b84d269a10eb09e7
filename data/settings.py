"""The settings under `data`."""

import itertools
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drafthead.data.distill.questions import check_mix
from drafthead.data.readers.conversations import Conversation, read_counting
from drafthead.errors import InputError, require_count, require_flag, require_number

MAX_LENGTH = 2048  # where data.max_length is null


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
    max_length: int | None
    batch_size: int | None
    seed: int
    cache_dir: str
    # A config that lacks these keys gets no such feature.
    encoding: str | None = None
    reasoning_tokens: int = 0
    thinking_modes: Sequence[Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        for name in ("conversations", "prompt_tokens", "document_tokens"):
            require_count(f"data.{name}", getattr(self, name))
        for name in ("limit", "batch_size"):
            if getattr(self, name) is not None:
                require_count(f"data.{name}", getattr(self, name))
        require_count("data.answer_tokens", self.answer_tokens, least=2)
        require_count("data.reasoning_tokens", self.reasoning_tokens, least=0)
        require_count("data.max_length", self.max_lengths[0], least=3)
        require_count("data.seed", self.seed, least=0)
        require_flag("data.regenerate", self.regenerate)
        require_flag("data.skip_broken", self.skip_broken)
        require_number("data.follow_ups", self.follow_ups, most=1, zero=True)
        require_number("data.sampled", self.sampled, most=0.9, zero=True)
        if not self.cache_dir:
            raise InputError("data.cache_dir must name a folder.")
        check_mix(self.mix)
        modes = [] if self.thinking_modes is None else self.thinking_modes
        if not isinstance(modes, list | tuple) or not all(isinstance(m, Mapping) for m in modes):
            raise InputError(
                "data.thinking_modes must be a list of chat_template_kwargs, as in "
                f"[{{enable_thinking:true}},{{enable_thinking:false}}], not {modes!r}."
            )
        if modes and not self.is_generated:
            raise InputError(
                "data.thinking_modes is for answers that the model writes, so set "
                "data.regenerate=true, or use model.chat_template_kwargs."
            )

    @property
    def max_lengths(self) -> tuple[int, int]:
        """The most tokens of an example: without reasoning, and with it."""
        if self.max_length is None:
            return MAX_LENGTH, MAX_LENGTH + self.reasoning_tokens
        return self.max_length, self.max_length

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
