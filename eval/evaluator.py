"""Running an evaluation, live or by replay, and caching what a sweep's points share."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from drafthead.data.readers.conversations import Conversation
from drafthead.data.token_cache import cached_date, hash_key
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.trees import TreeBuilder
from drafthead.decoding.verification.verifiers import Verifier, why_not_replayed
from drafthead.drafters.base import Drafter
from drafthead.errors import InputError
from drafthead.eval.live import diagnostics
from drafthead.eval.live.benchmark import (
    Baseline,
    Trial,
    gather_trials,
    run_benchmark,
)
from drafthead.eval.live.cost import cost
from drafthead.eval.prompts import BenchSettings, QuestionSet, count_turns, with_date
from drafthead.eval.replay.replayer import CACHE_BYTES, Replayer
from drafthead.eval.replay.transcript import Transcript
from drafthead.eval.results import collect
from drafthead.eval.results_format import COSTS
from drafthead.memory import explain_oom
from drafthead.models.chat.template import DATE_KEY
from drafthead.models.distributed import ALONE, Processes
from drafthead.models.loading.pretrained import Pretrained, load_pretrained

Value = TypeVar("Value")


@dataclass(frozen=True)
class Workload:
    """All that decides the answers, besides the base model."""

    prompts: Sequence[Conversation]
    bench: BenchSettings
    sampling: Sampling
    max_new_tokens: int
    seed: int


def check_replayable(verifier: Verifier) -> None:
    if reason := why_not_replayed(verifier):
        raise InputError(
            f"Replay cannot score the verifier {verifier.name}, {reason}; use mode=live."
        )


def _usual_tree(trials: Sequence[Trial]) -> TreeBuilder:
    """That of the most answers, which the results describe. An automatic one follows each call."""
    trees = [trial.tree for trial in trials if trial.tree]
    counts = Counter(map(repr, trees))  # a builder's options need not be hashable
    return max(trees, key=lambda tree: counts[repr(tree)])


@dataclass
class Evaluator:
    """Caches the last base model and head, replay's transcripts, and the baselines' timings."""

    processes: Processes = ALONE
    _cache: dict[str, tuple[object, Any]] = field(default_factory=dict)
    _transcripts: list[tuple[object, Transcript]] = field(default_factory=list)
    _baselines: list[tuple[object, Baseline]] = field(default_factory=list)
    _of_heads: list[tuple[object, dict[str, Any]]] = field(default_factory=list)

    def cached(self, name: str, key: object, make: Callable[[], Value]) -> Value:
        """A cache of one entry for each name: `make` runs again only when the key changes."""
        if name not in self._cache or self._key_of(name) != key:
            self._cache.pop(name, None)  # frees the old one first
            self._cache[name] = key, make()
        return self._cache[name][1]

    def _key_of(self, name: str) -> Any:
        return self._cache[name][0] if name in self._cache else None

    def base(self, loaded: Pretrained | None = None, /, **source: Any) -> Pretrained:
        """`source` has the arguments of `load_pretrained`, or describes the `loaded` model."""
        if self._key_of("base") != source:  # drop what depends on the old model
            self._transcripts.clear()
            self._cache.pop("frozen head", None)
        return self.cached("base", source, lambda: loaded or load_pretrained(**source))

    @explain_oom("loading")
    def frozen(self, head: Drafter) -> Drafter:
        """The head's copy for decoding with the cached base model. Freezing it is slow."""
        _, base = self._cache["base"]
        return self.cached("frozen head", head, lambda: head.for_decoding(base.model))

    def _key(self, workload: Workload) -> object:
        seed = None if workload.sampling.greedy else workload.seed
        return (
            self._key_of("base"),
            workload.prompts,
            workload.sampling,
            workload.max_new_tokens,
            seed,
        )

    @explain_oom("evaluating")
    def live(self, decoder: TreeDecoder, workload: Workload) -> dict[str, Any] | None:
        """Decode and time the prompts. Only the main process gets the results."""
        date = self.processes.on_main(lambda: decoder.base.chat.template.date)
        workload = replace(workload, prompts=with_date(workload.prompts, date))
        bench, key = workload.bench, (self._key(workload), workload.bench)
        known = next((b for k, b in self._baselines if k == key and bench.share_baseline), None)
        baseline = known or {}
        settings = (workload.sampling, workload.max_new_tokens, workload.seed)
        own = run_benchmark(decoder, workload.prompts, bench, *settings, baseline, self.processes)
        if known is None:
            self._baselines.append((key, baseline))
        if (results := self._results(own, decoder, workload)) is None:
            return None
        share = diagnostics.drafting_share(decoder, workload.sampling)
        return results | {"baseline_shared": known is not None, "drafting_share": share}

    @explain_oom("replaying")
    def replay(
        self, decoder: TreeDecoder, workload: Workload, cache: Path
    ) -> dict[str, Any] | None:
        """Count the steps that the decoder would take on plain decoding's cached answers."""
        check_replayable(decoder.verifier)
        chat = decoder.base.chat
        if chat.template.date:  # that of the cached answers, if there are any
            name = hash_key(chat.fingerprint(), [each.messages for each in workload.prompts])
            date = self.processes.on_main(lambda: cached_date(chat, cache / f"answers-{name}.date"))
            workload = replace(workload, prompts=with_date(workload.prompts, date))
        key, transcripts = (self._key(workload), workload.seed), self._transcripts
        if (transcript := next((t for k, t in transcripts if k == key), None)) is None:
            while sum(t.replayer.nbytes for _, t in transcripts if t.replayer) > CACHE_BYTES // 2:
                del transcripts[0]
            question_set = QuestionSet(decoder, workload.prompts, workload.seed, self.processes)
            # The prompts' ids are in the cache key, and they reflect the template's options.
            source = dict(self._key_of("base") or {})
            source.pop("chat_template_kwargs", None)
            settings = (workload.sampling, workload.max_new_tokens, cache, source or None)
            transcripts.append((key, transcript := Transcript(question_set, *settings)))
        own = transcript.score(decoder, workload.bench.batch_size)
        return self._results(own, decoder, workload, transcript.replayer)

    def _results(
        self,
        own: list[Trial],
        decoder: TreeDecoder,
        workload: Workload,
        replayer: Replayer | None = None,
    ) -> dict[str, Any] | None:
        trials = gather_trials(own, self.processes)
        if not self.processes.is_main:
            return None
        if self.processes.count > 1:
            replayer = None  # it has only this rank's answers
        decoder.use_tree(_usual_tree(trials))
        return collect(trials, decoder, workload.bench.batch_size) | {
            **(dict.fromkeys(COSTS) if decoder.verifier.lossless else cost(trials, decoder.base)),
            "step_ends": diagnostics.step_ends(trials, decoder, workload.sampling, replayer),
            **self._of_head(trials, decoder, workload, replayer),
            "samples": diagnostics.samples(trials, decoder.base.chat),
            "drawn_tree": diagnostics.drawn_tree(trials, decoder, workload.sampling, replayer),
            "skipped_prompts": count_turns(workload.prompts) - len(trials),
            "template_date": (trials[0].question.prompt.chat_template_kwargs or {}).get(DATE_KEY),
            "instruction": workload.bench.added_instruction,
            "seed": workload.seed,
            "processes": self.processes.count,
        }

    def _of_head(
        self,
        trials: Sequence[Trial],
        decoder: TreeDecoder,
        workload: Workload,
        replayer: Replayer | None,
    ) -> dict[str, Any]:
        """What does not depend on the tree, and so is computed once for each head and text."""
        head = self._key_of("head") or object()  # one that was not loaded here is always new
        texts = [trial.speculative.token_ids for trial in trials]
        key = decoder.head and head, decoder.verifier.lossless, self._key(workload), texts
        if all(known != key for known, _ in self._of_heads):
            rate = diagnostics.rejection_sampling_acceptance(trials, decoder, workload.sampling)
            found = diagnostics.chains(trials, decoder, workload.sampling, replayer)
            self._of_heads.append((key, found | {"rejection_sampling_acceptance": rate}))
        return next(found for known, found in self._of_heads if known == key)
