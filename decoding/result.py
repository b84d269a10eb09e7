"""What decoding returns. A result and each step of its trace draw themselves in Jupyter."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from drafthead.decoding import drawing
from drafthead.decoding.scheduler import Answer
from drafthead.decoding.trace import Verified
from drafthead.models.chat.tokenizer import Chat

StopReason = Literal["stop_token", "max_new_tokens", "context_length"]


@dataclass(frozen=True)
class Step:
    """One pass of the base model over a tree. Node 0 is the root, and its own parent."""

    text: str  # what the step added to the answer
    accepted: list[int]  # the drafted nodes that went into it, in order
    tokens: list[int] = field(repr=False)  # each node's
    labels: list[str] = field(repr=False)  # those tokens as text
    parents: list[int] = field(repr=False)
    draft_probs: list[float] | None = field(repr=False)  # given the parent; 1 for the root

    def _repr_html_(self) -> str:
        return drawing.tree(self.labels, self.parents, self.accepted)


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]  # the new tokens, with the stop token if there was one
    steps: int  # base-model passes after the prefill
    seed: int
    stop_reason: StopReason
    runs: list[int] = field(repr=False)  # how many tokens each step gave
    trace: list[Step] | None = field(default=None, repr=False, compare=False)

    @property
    def tokens_per_step(self) -> float:
        """The prefill gives the first token. With no step at all this is 1, as when plain."""
        return (len(self.token_ids) - 1) / self.steps if self.steps else 1.0

    def _repr_html_(self) -> str:
        trace = self.trace or []
        first = self.text[: len(self.text) - sum(len(step.text) for step in trace)]
        steps = [(s.text, run, s._repr_html_()) for s, run in zip(trace, self.runs, strict=False)]
        return drawing.answer(summary(self), first, steps)


def summary(result: Result) -> str:
    return (
        f"Tokens: {len(result.token_ids)}. Steps: {result.steps}. "
        f"Tokens per step: {result.tokens_per_step:.2f}."
    )


class Detokenizer:
    """Turns a growing answer into pieces of text, holding back a character that is not whole."""

    def __init__(self, chat: Chat) -> None:
        self.chat, self._spelt = chat, 0

    def piece(self, ids: Sequence[int], last: bool) -> str:
        """What the answer `ids` adds to the pieces so far."""
        text = _text(self.chat, ids)
        new = (text if last else text.rstrip("\N{REPLACEMENT CHARACTER}"))[self._spelt :]
        self._spelt += len(new)
        return new


def make_result(
    chat: Chat, answer: Answer, seed: int, max_new_tokens: int, traced: bool = False
) -> Result:
    ids = answer.token_ids
    reason: StopReason = "max_new_tokens" if len(ids) == max_new_tokens else "context_length"
    return Result(
        text=_text(chat, ids),
        token_ids=ids,
        steps=len(answer.runs),
        seed=seed,
        stop_reason="stop_token" if _stopped(chat, ids) else reason,
        runs=answer.runs,
        trace=list(_steps(chat, ids, answer.runs, answer.trees)) if traced else None,
    )


def _stopped(chat: Chat, ids: Sequence[int]) -> bool:
    return bool(ids) and ids[-1] in chat.stop_ids


def _text(chat: Chat, ids: Sequence[int]) -> str:
    return chat.decode(ids[:-1] if _stopped(chat, ids) else ids)


def _steps(
    chat: Chat, ids: list[int], runs: list[int], trees: Sequence[Verified]
) -> Iterator[Step]:
    detokenizer, length = Detokenizer(chat), 1
    detokenizer.piece(ids[:1], last=False)
    drafted = {token for tree in trees for token in tree.tokens}
    labels = {token: chat.tokenizer.decode([token]) for token in drafted}
    for run, (tokens, parents, path, probs) in zip(runs, trees, strict=True):
        length += run
        text = detokenizer.piece(ids[:length], last=length == len(ids))
        # A stop token or the limit may end the answer before the path ends.
        yield Step(text, path[1 : run + 1], tokens, [labels[t] for t in tokens], parents, probs)
