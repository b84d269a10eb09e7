"""Running prompts through speculative decoding and its baselines, side by side."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from tqdm.auto import tqdm

from drafthead.data.readers.conversations import Conversation
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.prefill.bulk import gains_by_prefilling_ahead
from drafthead.decoding.sampling import Sampling, penalize
from drafthead.decoding.trees import TreeBuilder
from drafthead.eval.live.timing import Timed, Transformers, time_decoder
from drafthead.eval.prompts import BenchSettings, Question, QuestionSet
from drafthead.kernels.twins.topk import gumbel
from drafthead.models.base import BaseModel
from drafthead.models.distributed import ALONE, Processes

WARM_UP_TOKENS = 4
BATCHES_PER_CALL = 8  # so that freed batch slots take new requests, as they do in use


@dataclass(frozen=True)
class Difference:
    """Where an output first departs from plain decoding's."""

    position: int
    logit_margin: float  # between the two tokens with their noise, in a third pass over the prefix


@dataclass(frozen=True)
class Trial:
    question: Question
    text: str
    speculative: Timed
    plain: Timed | None = None  # None in replay, where nothing is timed
    transformers: Timed | None = None
    difference: Difference | None = None
    tree: TreeBuilder | None = None  # an automatic one may differ between calls

    @property
    def group(self) -> str:
        return self.question.prompt.category or "other"


# What no head or tree changes, by (conversation, turn): plain decoding, and transformers if it ran
Baseline = dict[tuple[int, int], tuple[Timed, Timed | None]]


def split_into_calls(questions: Sequence[Question], batch_size: int) -> list[Sequence[Question]]:
    """The questions that go to the decoder together."""
    count = 1 if batch_size == 1 else batch_size * BATCHES_PER_CALL
    return [questions[start : start + count] for start in range(0, len(questions), count)]


def run_benchmark(
    decoder: TreeDecoder,
    prompts: Sequence[Conversation],
    settings: BenchSettings,
    sampling: Sampling,
    max_new_tokens: int,
    seed: int,
    baseline: Baseline | None = None,
    processes: Processes = ALONE,
) -> list[Trial]:
    """This process's trials. What `baseline` lacks is timed too, and added to it."""
    question_set = QuestionSet(decoder, prompts, seed, processes)
    comparison = _Comparison(
        decoder, settings, sampling, max_new_tokens, {} if baseline is None else baseline
    )
    questions, trials = question_set.first_turn, list[Trial]()
    while questions:
        startup = comparison.warm_up(questions)
        task = "Evaluating" + f" turn {questions[0].turn}" * (questions[0].turn > 1)
        shown = tqdm(
            split_into_calls(questions, settings.batch_size), task, disable=not processes.is_main
        )
        new = [
            trial for n, asked in enumerate(shown) for trial in comparison.run(asked, n % 2 == 1)
        ]
        ours = new[0].speculative
        ours = replace(ours, setup_seconds=ours.setup_seconds + startup)
        trials += [replace(new[0], speculative=ours), *new[1:]]
        # Plain decoding's answers, so that every head is asked the same.
        questions = question_set.next_turn(
            [(t.question, t.plain.token_ids) for t in new if t.plain]
        )
    return trials


class _Comparison:
    """Interleaves the decoders on each prompt, so that a drift in speed affects them alike."""

    def __init__(
        self,
        decoder: TreeDecoder,
        settings: BenchSettings,
        sampling: Sampling,
        tokens: int,
        baseline: Baseline,
    ) -> None:
        self.decoder, self.settings, self.baseline = decoder, settings, baseline
        self.sampling, self.tokens = sampling, tokens
        self.plain = TreeDecoder(decoder.base)
        # Speed is always set against the fastest plain decoding, which an invariant one is not.
        self.exact = TreeDecoder(decoder.base, invariant=True) if decoder.invariant else None
        self.seen: Counter[str | None] = Counter()

    @cached_property
    def transformers(self) -> Transformers:
        return Transformers(self.decoder.base)

    def _time(self, decoder: TreeDecoder, asked: Sequence[Question], tokens: int) -> list[Timed]:
        prompts, seeds = [q.ids for q in asked], [q.seed for q in asked]
        return time_decoder(
            decoder, prompts, tokens, self.sampling, seeds, self.settings.batch_size
        )

    def _has_baseline(self, asked: Sequence[Question]) -> bool:
        return all((q.conversation, q.turn) in self.baseline for q in asked)

    def _times_transformers(self, question: Question) -> bool:
        wanted = self.settings.transformers_prompts * (self.settings.batch_size == 1)
        known = self.decoder.base.model.in_transformers
        return known and self.seen[question.prompt.category] < wanted

    def warm_up(self, questions: Sequence[Question]) -> float:
        """The seconds that speculative decoding took to compile and capture."""
        by_length, size = sorted(questions, key=lambda q: len(q.ids)), self.settings.batch_size
        startup, known = 0.0, self._has_baseline(questions)
        # A long queue is prefilled in passes of other shapes, which have kernels of their own.
        runner, calls = self.decoder.scheduler.runner, split_into_calls(questions, size)
        queues = [call for call in calls if gains_by_prefilling_ahead(runner, len(call), size)]
        for batch in (by_length[-size:], by_length[:size], *queues):
            startup += sum(a.setup_seconds for a in self._time(self.decoder, batch, WARM_UP_TOKENS))
            if not known:
                self._time(self.plain, batch, WARM_UP_TOKENS)
        if not known and self._times_transformers(first := questions[0]):
            self.transformers.time(first.ids, WARM_UP_TOKENS, self.sampling, first.seed)
        return startup

    def run(self, asked: Sequence[Question], speculative_first: bool) -> list[Trial]:
        sides = [self.decoder] if self._has_baseline(asked) else [self.plain, self.decoder]
        timed = {
            s: self._time(s, asked, self.tokens) for s in sides[:: -1 if speculative_first else 1]
        }
        for question, answer in zip(asked, timed.get(self.plain, []), strict=False):
            self.baseline[question.conversation, question.turn] = (
                answer,
                self._time_transformers(question),
            )
        baselines = [self.baseline[q.conversation, q.turn] for q in asked]
        wanted = [plain for plain, _ in baselines]
        if self.exact:
            wanted = self._time(self.exact, asked, self.tokens)
        base, trials = self.decoder.base, []
        for q, ours, others, right in zip(
            asked, timed[self.decoder], baselines, wanted, strict=True
        ):
            difference = first_difference(
                base.model, q.ids, ours.token_ids, right.token_ids, self.sampling, q.seed
            )
            text = base.chat.decode(ours.token_ids)
            trials.append(Trial(q, text, ours, *others, difference, self.decoder.tree))
        return trials

    def _time_transformers(self, question: Question) -> Timed | None:
        if not self._times_transformers(question):
            return None
        self.seen[question.prompt.category] += 1
        tokens = min(self.tokens, self.settings.transformers_tokens)
        return self.transformers.time(question.ids, tokens, self.sampling, question.seed)


def gather_trials(trials: list[Trial], processes: Processes) -> list[Trial]:
    """Every process's trials, in the order of one process's. They start up side by side."""
    if not processes.is_main:
        trials = [replace(t, speculative=replace(t.speculative, setup_seconds=0)) for t in trials]
    everyone = [trial for share in processes.gather(trials) for trial in share]
    return sorted(everyone, key=lambda t: (t.question.turn, t.question.conversation))


@torch.no_grad()
def first_difference(
    model: BaseModel,
    prompt: list[int],
    ours: list[int],
    plain: list[int],
    sampling: Sampling | None = None,
    seed: int = 0,
) -> Difference | None:
    if ours == plain:
        return None
    sampling = sampling or Sampling()
    position = next(i for i, (a, b) in enumerate(zip(ours, plain, strict=False)) if a != b)
    tokens = torch.tensor([prompt + plain[:position]], device=model.device)
    hidden, _ = model.forward(tokens, torch.arange(tokens.shape[1], device=model.device)[None])
    pair = torch.tensor([ours[position], plain[position]])
    logits = model.output(hidden[:, -1:]).cpu()
    scores = penalize(logits, tokens[:, None].cpu(), sampling.repetition_penalty)[0, 0, pair]
    if not sampling.greedy:  # what the two competed on, in units of logits
        noise = gumbel(torch.tensor([seed]), torch.tensor([[position]]), pair)
        scores += sampling.temperature * noise[0, 0]
    return Difference(position, abs(float(scores[0] - scores[1])))
