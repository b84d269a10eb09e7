"""What results hold besides the timed answers. It is found after them, most of it from a sample."""

import itertools
import math
from collections.abc import Sequence
from os.path import commonprefix
from typing import Any

import torch

from drafthead.data.corpus import Corpus
from drafthead.decoding.batch import Request, sampling_mode
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.sampling import Sampling, penalize, truncate
from drafthead.decoding.tracing.causes import cause_of, count_causes
from drafthead.decoding.tracing.draft_ranks import draft_vocabulary
from drafthead.decoding.verification.verifiers import why_not_replayed
from drafthead.drafters.base import Drafter, call_begin
from drafthead.drafters.search import Roots, reorder
from drafthead.eval.live.benchmark import Trial
from drafthead.eval.perf.timer import milliseconds
from drafthead.eval.replay.chains import KEYS, chain_metrics
from drafthead.eval.replay.replayer import LIMITS, Replayer, StepEnd
from drafthead.kernels.cuda_graphs import Work
from drafthead.kernels.modes import FROZEN_WEIGHTS, ONE_OFF_TREE
from drafthead.models.base import BaseModel
from drafthead.models.chat.tokenizer import Chat
from drafthead.models.hardware import clock

SAMPLES = 8  # answers that are cut into their steps
REJECTION_TOKENS = {"cpu": 768, "cuda": 32768}  # of prompts and answers
POSITIONS_AT_ONCE = 128
REPEATS = {"cpu": 3, "cuda": 20}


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


@FROZEN_WEIGHTS.on()  # as in decoding, whose compiled kernels then serve
@ONE_OFF_TREE.on()
def drawn_tree(
    trials: Sequence[Trial], decoder: TreeDecoder, sampling: Sampling, replayer: Replayer | None
) -> dict[str, Any] | None:
    """The tree of one step: of the first answer with this tree, one at the upper quartile.

    A `replayer` holds the trials' answers, in their order.
    """
    own = repr(decoder.tree)
    index = next(
        (i for i, t in enumerate(trials) if t.speculative.runs and repr(t.tree) == own), None
    )
    if index is None or not decoder.tree.reach(decoder.head) or why_not_replayed(decoder.verifier):
        return None
    question, answer, chat = trials[index].question, trials[index].speculative, decoder.base.chat
    step = answer.runs.index(sorted(answer.runs)[len(answer.runs) * 3 // 4])
    root, example = sum(answer.runs[:step]), index if replayer else 0
    if replayer is None:
        corpus = Corpus.of([(question.ids, answer.token_ids[: root + answer.runs[step] + 1])])
        one_root = LIMITS["cpu"]  # as in decoding
        replayer = Replayer(decoder.base.model, corpus, sampling, [question.seed], limits=one_root)
    tree, accepted = replayer.step(decoder.head, decoder.tree, example, root)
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


def step_ends(
    trials: Sequence[Trial], decoder: TreeDecoder, sampling: Sampling, replayer: Replayer | None
) -> dict[str, int] | None:
    """How many steps ended for each cause. The head ranks the answers' tokens again to tell."""
    if (head := decoder.head) is None:
        return None
    vocabulary, drafts = draft_vocabulary(head), decoder.verifier.drafts
    sampled = drafts == "sampled" and not sampling.greedy
    ends: dict[StepEnd, tuple[int, int, int, bool]] = {}  # the first arguments of `cause_of`
    for index, trial in enumerate(trials):
        assert trial.tree is not None
        tokens, runs = trial.speculative.token_ids, trial.speculative.runs
        for root, run in zip(itertools.accumulate(runs, initial=0), runs[:-1], strict=False):
            sizes = trial.tree._children(run - 1), trial.tree.depth
            facts = *sizes, run - 1, tokens[root + run] in vocabulary
            ends[StepEnd(index, root, run - 1)] = facts
    ranks = {}
    if unclear := [end for end, facts in ends.items() if cause_of(*facts, None, sampled) == "rank"]:
        if replayer is None:
            corpus = Corpus.of((t.question.ids, t.speculative.token_ids) for t in trials)
            noisy = sampling if drafts == "coupled" else None
            seeds = [trial.question.seed for trial in trials]
            replayer = Replayer(decoder.base.model, corpus, noisy, seeds, cache_bytes=0)
        ranks = replayer.ranks(head, unclear, max(ends[end][0] for end in unclear))
    causes = [cause_of(*facts, ranks.get(end), sampled) for end, facts in ends.items()]
    return count_causes(causes + ["end" for trial in trials if trial.speculative.runs])


def chains(
    trials: Sequence[Trial], decoder: TreeDecoder, sampling: Sampling, replayer: Replayer | None
) -> dict[str, Any]:
    """Of greedy drafts, as a server's are, even where the answers were sampled."""
    head = decoder.head
    if head is None or not (head.is_stored and decoder.verifier.lossless):
        return dict.fromkeys(KEYS)
    if replayer is None or not sampling.greedy:
        corpus = Corpus.of((t.question.ids, t.speculative.token_ids) for t in trials)
        replayer = Replayer(decoder.base.model, corpus, cache_bytes=0)
    return chain_metrics(replayer, head)


@torch.no_grad()
def drafting_share(decoder: TreeDecoder, sampling: Sampling) -> float:
    """Timed on the batch that the decoder's last call left, whose texts a step does not change."""
    static, model = decoder.scheduler.latest, decoder.base.model
    if not static.runner.depth:
        return 0.0
    mode = sampling_mode([Request((), 1, sampling=sampling)])

    @FROZEN_WEIGHTS.on()
    def draft() -> None:
        static.runner.draft(static.batch, mode)

    def step() -> None:
        static.runner.step(static.batch, mode)

    return min(_milliseconds(draft, model) / _milliseconds(step, model), 1.0)


def _milliseconds(work: Work, model: BaseModel) -> float:
    """As the scheduler runs a step: captured if the model allows it, or else eager."""
    repeats = REPEATS[model.device.type]
    if model.can_capture_step:
        return milliseconds(work, model.device, repeats).median

    def awaited() -> None:
        work()
        clock(model.device)

    return milliseconds(awaited, torch.device("cpu"), repeats).median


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
@FROZEN_WEIGHTS.on()
def overlaps(
    model: BaseModel, head: Drafter, prompt: list[int], answer: list[int], sampling: Sampling
) -> torch.Tensor:
    """For each answer token after the first, the sum of min(p, q) over the vocabulary."""
    tokens = torch.tensor([prompt + answer], device=model.device)
    positions = torch.arange(tokens.shape[1], device=model.device)[None]
    hidden, features = model.forward(tokens, positions, layers=head.layers)
    next_tokens = tokens.roll(-1, 1)
    state, context = call_begin(head, model.embed, features, tokens, next_tokens, positions)

    def chances(logits: torch.Tensor) -> torch.Tensor:
        return (truncate(logits, sampling) / sampling.temperature).softmax(-1)[0]

    drafted, found = slice(head.vocab_size) if head.token_ids is None else head.token_ids, []
    for roots in positions[0, len(prompt) : -1].split(POSITIONS_AT_ONCE):
        seen = torch.where(positions <= roots[:, None], tokens, tokens[0, 0])[None]
        p = chances(penalize(model.output(hidden[:, roots]), seen, sampling.repetition_penalty))
        starts = Roots(tokens[:, roots], reorder(state, roots[None] - 1), context)
        logits = next(head.drafted_logits(model.embed, starts, starts.tokens[..., None])).float()
        q = chances(logits if head.frozen_bias is None else logits + head.frozen_bias)
        found.append(q.minimum(p[:, drafted]).sum(-1))
    return torch.cat(found)
