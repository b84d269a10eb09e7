"""What results hold besides the timed answers. It is found after them, from a sample."""

import itertools
import math
import statistics
from collections.abc import Sequence
from functools import partial
from os.path import commonprefix
from typing import Any

import torch

from drafthead.data.corpus import Corpus
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.sampling import Sampling, penalize, truncate
from drafthead.decoding.step import Request
from drafthead.drafters.base import Drafter
from drafthead.eval.benchmark import Trial
from drafthead.eval.replay import Replayer
from drafthead.kernels import ops
from drafthead.kernels.graphs import Work, capture
from drafthead.kernels.mode import CHAINED
from drafthead.models.base import BaseModel
from drafthead.models.chat import Chat
from drafthead.models.hardware import clock

SAMPLES = 8  # answers that are cut into their steps
REJECTION_TOKENS = {"cpu": 768, "cuda": 32768}  # of prompts and answers
POSITIONS_AT_ONCE = 128
REPEATS = {"cpu": 1, "cuda": 20}  # in one timing


def samples(trials: Sequence[Trial], chat: Chat) -> list[dict[str, Any]]:
    """The first answer of each group: the text that the prefill gave, then that of each step."""
    firsts: dict[str, int] = {}
    for index, trial in enumerate(trials):
        firsts.setdefault(trial.group, index)
    chosen = list(firsts.values())[:SAMPLES] if len(firsts) > 1 else range(len(trials))[:3]
    return [{"answer": index, "pieces": _pieces(trials[index], chat)} for index in chosen]


def _pieces(trial: Trial, chat: Chat) -> list[str]:
    """A character whose bytes span two steps goes to the later one."""
    ids, text = trial.speculative.token_ids, trial.text
    ends = itertools.accumulate(trial.speculative.runs, initial=1)
    lengths = (len(commonprefix([chat.decode(ids[:end]), text])) for end in ends)  # noqa: RUF071
    cuts = itertools.accumulate(lengths, max, initial=0)
    return [text[start:end] for start, end in itertools.pairwise(cuts)]


@CHAINED.on()  # as in decoding, whose compiled kernels then serve
def drawn_tree(
    trials: Sequence[Trial], decoder: TreeDecoder, sampling: Sampling
) -> dict[str, Any] | None:
    """The tree of one step, replayed: of the first answer's steps, one at the upper quartile."""
    index = next((i for i, trial in enumerate(trials) if trial.speculative.runs), None)
    if index is None or not decoder.tree.reach(decoder.head):
        return None
    question, answer, chat = trials[index].question, trials[index].speculative, decoder.base.chat
    step = answer.runs.index(sorted(answer.runs)[len(answer.runs) * 3 // 4])
    root = sum(answer.runs[:step])
    corpus = Corpus.of([(question.ids, answer.token_ids[: root + answer.runs[step] + 1])])
    replayer = Replayer(decoder.base.model, corpus, sampling, [question.seed])
    tree, accepted = replayer.step(decoder.head, decoder.tree, 0, root)
    used = tree.valid[0].nonzero()[:, 0].tolist()
    tokens, parents = tree.tokens[0].tolist(), tree.parents[0].tolist()
    return {
        "answer": index,
        "step": step,
        "before": chat.decode(answer.token_ids[:root]),
        "tokens": [chat.tokenizer.decode([tokens[node]]) for node in used],
        "parents": [used.index(parents[node]) for node in used],
        "accepted": [used.index(node) for node in accepted],
    }


@torch.no_grad()
def drafting_share(
    decoder: TreeDecoder, last_call: Sequence[Trial], sampling: Sampling, tokens: int, rows: int
) -> float:
    """Timed on the batch that the decoder's last call left, whose texts a step does not change."""
    engine, model = decoder.engine, decoder.base.model
    if not engine.stepper.depth:
        return 0.0
    prompts = [trial.question.ids for trial in last_call]
    requests = [Request(ids, min(tokens, model.context_length - len(ids))) for ids in prompts]
    batch, step = engine.prepare(requests, sampling, min(rows, len(requests)))

    @CHAINED.on()
    def draft() -> None:
        engine.stepper.draft(batch, sampling)

    # Launched one by one, its kernels would take longer than they do in the step's graph.
    alone = draft if isinstance(step, partial) else capture(draft, model.device)
    times = [[_seconds(work, model.device) for work in (alone, step)] for _ in range(3)]
    drafting, whole = map(statistics.median, zip(*times, strict=True))
    return min(drafting / whole, 1.0)


def _seconds(work: Work, device: torch.device) -> float:
    started = clock(device)
    for _ in range(REPEATS[device.type]):
        work()
    return clock(device) - started


def rejection_sampling_acceptance(
    trials: Sequence[Trial], decoder: TreeDecoder, sampling: Sampling
) -> float | None:
    """Over evenly spaced answers, as many as take a few seconds."""
    model, head = decoder.base.model, decoder.head
    texts = [(t.question.ids, t.speculative.token_ids) for t in trials if t.speculative.runs]
    if sampling.greedy or head is None or not texts:
        return None
    size = sum(len(prompt) + len(answer) for prompt, answer in texts)
    chosen = texts[:: math.ceil(size / REJECTION_TOKENS[model.device.type])]
    return float(torch.cat([overlaps(model, head, *text, sampling) for text in chosen]).mean())


@torch.no_grad()
@CHAINED.on()
def overlaps(
    model: BaseModel, head: Drafter, prompt: list[int], answer: list[int], sampling: Sampling
) -> torch.Tensor:
    """For each answer token after the first, the sum of min(p, q) over the vocabulary."""
    tokens = torch.tensor([prompt + answer], device=model.device)
    positions = torch.arange(tokens.shape[1], device=model.device)[None]
    hidden, features = model.forward(tokens, positions, layers=head.layers)
    following = model.embed(tokens.roll(-1, 1))
    state, context = head.begin(features, following, positions, None)
    _, vectors = head.step(state, following, 0, context)

    def chances(logits: torch.Tensor) -> torch.Tensor:
        return (truncate(logits, sampling) / sampling.temperature).softmax(-1)[0]

    found = []
    for roots in positions[0, len(prompt) : -1].split(POSITIONS_AT_ONCE):
        seen = torch.where(positions <= roots[:, None], tokens, tokens[0, 0])[None]
        p = chances(penalize(model.output(hidden[:, roots]), seen, sampling.repetition_penalty))
        logits = ops.linear(vectors[:, roots - 1], head.output(0)).float()
        q = chances(logits if head.frozen_bias is None else logits + head.frozen_bias)
        found.append(q.minimum(p if head.token_ids is None else p[:, head.token_ids]).sum(-1))
    return torch.cat(found)
