"""Counts of what became of a data set's records and answers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

# Why an answer is skipped
NO_ROOM = "whose prompt fills data.max_length or the context"
TOO_SHORT = "of fewer than two tokens"
LOOPING = "that loop"
NO_TEXT = "with no text"
BEFORE_QUESTION = "that come before any question"
REFUSED = "whose prompt the chat template refuses"
UNUSABLE = "in a record that does not suit the model"
UNSUPPORTED_CALL = "that are a tool call which the chat template cannot write"
# Why one is truncated
AT_LENGTH = "at data.max_length or the context"
AT_BUDGET = "at data.answer_tokens"
AT_REASONING_BUDGET = "at data.reasoning_tokens"
AT_STOP = "at a stop token in their text"
AT_CALL = "at a tool call which the chat template cannot write"


@dataclass
class DataStats:
    records: Counter[str] = field(default_factory=Counter)  # each by cause
    skipped: Counter[str] = field(default_factory=Counter)
    truncated: Counter[str] = field(default_factory=Counter)
    began_reasoning: int = 0  # of the answers that the model wrote, the skipped ones too
    finished_reasoning: int = 0
    lost_reasoning: int = 0  # recorded answers whose reasoning the template has no place for

    @property
    def finished_share(self) -> float | None:
        return self.finished_reasoning / self.began_reasoning if self.began_reasoning else None


def format_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {cause}" for cause, count in counts.items())
