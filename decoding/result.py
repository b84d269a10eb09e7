"""What decoding returns. A result and each step of its trace draw themselves in Jupyter."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from drafthead.decoding.batch import Request
from drafthead.decoding.scheduler import SequenceOutput
from drafthead.decoding.tracing import notebook_html
from drafthead.decoding.tracing.causes import CAUSES, count_causes
from drafthead.decoding.tracing.tracer import Verified
from drafthead.models.chat.detokenizer import INCOMPLETE, Detokenizer
from drafthead.models.chat.tokenizer import Chat

StopReason = Literal["stop_token", "stop_string", "max_new_tokens", "context_length"]


@dataclass(frozen=True)
class Step:
    """One pass of the base model over a tree. Node 0 is the root, and its own parent."""

    text: str  # what the step added to the answer
    accepted: list[int]  # the drafted nodes that went into it, in order
    tokens: list[int] = field(repr=False)  # each node's
    labels: list[str] = field(repr=False)  # those tokens as text
    parents: list[int] = field(repr=False)
    draft_probs: list[float] | None = field(default=None, repr=False)  # given the parent
    base_probs: list[float] | None = field(default=None, repr=False)  # likewise
    base_token: int | None = None  # what the base model chose after the accepted path
    rank: int | None = None  # of that token among the head's choices there, from 1
    cause: str | None = None  # why the step ended: one of `CAUSES`, or None without a head

    def _repr_html_(self) -> str:
        note = f"Ended: {CAUSES[self.cause].title}." if self.cause else ""
        if self.rank:
            note += f" The base model's token had the rank {self.rank} in the draft."
        return notebook_html.tree(self.labels, self.parents, self.accepted, note)


@dataclass(frozen=True)
class Result:
    text: str
    token_ids: list[int]  # the new tokens, up to the stop token or the end of the stop string
    steps: int  # base-model passes after the prefill
    seed: int
    stop_reason: StopReason
    runs: list[int] = field(repr=False)  # how many tokens each step gave
    trace: list[Step] | None = field(default=None, repr=False, compare=False)
    logprobs: list[float] | None = field(default=None, repr=False)  # one for each of `token_ids`

    @property
    def tokens_per_step(self) -> float:
        """The prefill gives the first token. With no step at all this is 1, as when plain."""
        return (len(self.token_ids) - 1) / self.steps if self.steps else 1.0

    def _repr_html_(self) -> str:
        trace = self.trace or []
        first = self.text[: len(self.text) - sum(len(step.text) for step in trace)]
        steps = [(s.text, run, s._repr_html_()) for s, run in zip(trace, self.runs, strict=False)]
        causes = count_causes(step.cause for step in trace)
        return notebook_html.answer(summary(self), first, steps, causes)


def summary(result: Result) -> str:
    return (
        f"Tokens: {len(result.token_ids)}. Steps: {result.steps}. "
        f"Tokens per step: {result.tokens_per_step:.2f}."
    )


def make_result(
    chat: Chat, request: Request, answer: SequenceOutput, max_new_tokens: int, traced: bool = False
) -> Result:
    ids, stop = answer.token_ids, request.sampling.stop
    reason: StopReason = "max_new_tokens" if len(ids) == max_new_tokens else "context_length"
    shown = ids
    if ids and ids[-1] in request.sampling.stop_ids(chat.stop_ids):
        shown, reason = ids[:-1], "stop_token"
    text = chat.decode(shown)
    if stop or INCOMPLETE in text:  # or else the text is what a stream gives already
        detokenizer = Detokenizer(chat.decode, stop)
        for count, token in enumerate(shown, 1):
            if detokenizer.push([token]):  # decoding ran on, to the end of that step at least
                ids, reason = ids[:count], "stop_string"
                break
        text = detokenizer.final_text
    starts = itertools.accumulate(answer.runs, initial=1)
    runs = [
        min(n, len(ids) - at) for at, n in zip(starts, answer.runs, strict=False) if at < len(ids)
    ]
    return Result(
        text=text,
        token_ids=ids,
        steps=len(runs),
        seed=request.seed,
        stop_reason=reason,
        runs=runs,
        trace=list(_steps(chat, text, ids, runs, answer.trees)) if traced else None,
        logprobs=(answer.logprobs or [])[: len(ids)] if request.logprobs else None,
    )


def _steps(
    chat: Chat, text: str, ids: list[int], runs: list[int], trees: Sequence[Verified]
) -> Iterator[Step]:
    detokenizer, count = Detokenizer(chat.decode), 1
    detokenizer.push(ids[:1])
    drafted = {token for tree in trees for token in tree.tokens}
    labels = {token: chat.tokenizer.decode([token]) for token in drafted}
    for run, tree in zip(runs, trees, strict=False):
        start = len(detokenizer.text)
        detokenizer.push(ids[count : (count := count + run)])
        added = text[start : len(detokenizer.text) if count < len(ids) else None]
        fields = tree._asdict()
        path, shown = fields.pop("path"), [labels[token] for token in tree.tokens]
        if run < len(path):  # a stop or the limit ended the answer before the path ended
            fields |= {"base_token": None, "rank": None}
        if count == len(ids) and tree.cause:
            fields["cause"] = "end"
        yield Step(added, path[1 : run + 1], labels=shown, **fields)
