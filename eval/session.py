"""One evaluation from start to results, and what the points of a sweep can share."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from drafthead.data.conversations import Conversation
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.sampling import Sampling
from drafthead.eval import extras
from drafthead.eval.benchmark import Baseline, Trial, calls, gathered, run_benchmark
from drafthead.eval.prompts import BenchSettings, Interview
from drafthead.eval.results import collect
from drafthead.eval.transcript import Transcript
from drafthead.memory import naming_memory
from drafthead.models.pretrained import Pretrained, load_pretrained
from drafthead.models.processes import ALONE, Processes


@dataclass(frozen=True)
class Task:
    """All that decides the answers, besides the base model."""

    prompts: Sequence[Conversation]
    bench: BenchSettings
    sampling: Sampling
    max_new_tokens: int
    seed: int


@dataclass
class Session:
    """Holds one base model and one transcript at a time, and every baseline, which is small."""

    processes: Processes = ALONE
    _base: tuple[object, Pretrained] | None = None
    _transcript: tuple[object, Transcript] | None = None
    _baselines: list[tuple[object, Baseline]] = field(default_factory=list)

    def base(self, **source: Any) -> Pretrained:
        """The arguments are those of `load_pretrained`."""
        if self._base is None or self._base[0] != source:
            self._base = self._transcript = None  # frees the old model first
            self._base = source, load_pretrained(**source)
        return self._base[1]

    @property
    def _source(self) -> object:
        return self._base and self._base[0]

    def _key(self, task: Task) -> object:
        seed = None if task.sampling.greedy else task.seed
        return self._source, task.prompts, task.sampling, task.max_new_tokens, seed

    @naming_memory("evaluating")
    def live(self, decoder: TreeDecoder, task: Task) -> dict[str, Any] | None:
        """The results, which only the main process gets."""
        bench, key = task.bench, (self._key(task), task.bench)
        known = next((b for k, b in self._baselines if k == key and bench.share_baseline), None)
        baseline = known or {}
        answering = (task.sampling, task.max_new_tokens, task.seed)
        own = run_benchmark(decoder, task.prompts, bench, *answering, baseline, self.processes)
        if known is None:
            self._baselines.append((key, baseline))
        if (results := self._results(own, decoder, task)) is None:
            return None
        last_turn = [trial for trial in own if trial.question.turn == own[-1].question.turn]
        count = len(calls([trial.question for trial in last_turn], bench.batch_size)[-1])
        share = extras.drafting_share(
            decoder, own[-count:], task.sampling, task.max_new_tokens, bench.batch_size
        )
        return results | {"baseline_shared": known is not None, "drafting_share": share}

    @naming_memory("replaying")
    def replayed(self, decoder: TreeDecoder, task: Task, cache: Path) -> dict[str, Any] | None:
        key = self._key(task), task.seed
        if self._transcript is None or self._transcript[0] != key:
            self._transcript = None
            interview = Interview(decoder, task.prompts, task.seed, self.processes)
            made = Transcript(interview, task.sampling, task.max_new_tokens, cache, self._source)
            self._transcript = key, made
        return self._results(
            self._transcript[1].score(decoder, task.bench.batch_size), decoder, task
        )

    def _results(self, own: list[Trial], decoder: TreeDecoder, task: Task) -> dict[str, Any] | None:
        trials = gathered(own, self.processes)
        if not self.processes.is_main:
            return None
        rate = extras.rejection_sampling_acceptance(trials, decoder, task.sampling)
        return collect(trials, decoder, task.bench.batch_size) | {
            "rejection_sampling_acceptance": rate,
            "samples": extras.samples(trials, decoder.base.chat),
            "drawn_tree": extras.drawn_tree(trials, decoder, task.sampling),
            "seed": task.seed,
            "processes": self.processes.count,
        }
