"""`mode=replay`: plain decoding answers a benchmark once, and heads are scored on its text."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from tqdm.auto import tqdm

from drafthead.data.corpus import Corpus
from drafthead.data.token_cache import read_cache
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.trees import TreeBuilder
from drafthead.drafters.base import Drafter
from drafthead.eval.live.benchmark import Trial, split_into_calls
from drafthead.eval.live.timing import Timed
from drafthead.eval.prompts import Question, QuestionSet
from drafthead.eval.replay.replayer import Replayer
from drafthead.files import make_folder
from drafthead.kernels.cuda_graphs import precompile
from drafthead.kernels.modes import FROZEN_WEIGHTS, ONE_OFF_TREE

BATCH_SIZE = {"cpu": 16, "cuda": 64}


class Transcript:
    def __init__(
        self,
        question_set: QuestionSet,
        sampling: Sampling,
        tokens: int,
        cache: Path,
        source: object,
    ) -> None:
        """`source` is how the model was loaded, which is part of the cache's key."""
        self.source = source
        self.base, self.sampling, self.tokens = question_set.decoder.base, sampling, tokens
        self.turns: list[list[Question]] = []
        self.answered: list[tuple[Question, Sequence[int]]] = []
        questions = question_set.first_turn
        while questions:
            answered = list(zip(questions, self._answers(questions, cache), strict=True))
            self.turns.append(questions)
            self.answered += answered
            questions = question_set.next_turn(answered)
        self.texts = [self.base.chat.decode(answer) for _, answer in self.answered]
        self.replayer: Replayer | None = None
        self._compiled: list[object] = []
        if self.answered:  # a process may have been given no prompt
            corpus = Corpus.of((question.ids, answer) for question, answer in self.answered)
            seeds = [question.seed for question, _ in self.answered]
            self.replayer = Replayer(self.base.model, corpus, sampling, seeds)

    def _answers(self, questions: Sequence[Question], cache: Path) -> list[Sequence[int]]:
        path = cache / f"answers-{self._key(questions)}.safetensors"
        if (corpus := read_cache(path, "answers")) is not None:
            return [corpus.example(index)[1] for index in range(len(corpus))]
        make_folder(cache)  # before the work, which it would be a pity to lose
        plain, size = TreeDecoder(self.base), BATCH_SIZE[self.base.model.device.type]
        answers: list[Sequence[int]] = []
        for asked in tqdm(split_into_calls(questions, size), "Answering"):
            results = plain.generate(
                [question.ids for question in asked],
                max_new_tokens=self.tokens,
                seed=[question.seed for question in asked],
                batch_size=size,
                **vars(self.sampling),
            )
            answers += [result.token_ids for result in results]
        Corpus.of(zip((q.ids for q in questions), answers, strict=True)).save(path)
        return answers

    def _key(self, questions: Sequence[Question]) -> str:
        """A hash of everything that decides the answers."""
        model = self.base.model
        # Such settings as rope's change the answers and are in no weight.
        config = [
            path.read_bytes().hex() for path in Path(self.base.folder or "").glob("config.json")
        ]
        made_by = [model.spec.fingerprint, config, str(model.dtype), model.device.type, self.source]
        made_by.append(self.base.chat.fingerprint())  # which covers the features of images
        asked = [(q.ids, None if self.sampling.greedy else q.seed) for q in questions]
        text = json.dumps(
            [made_by, self.base.chat.stop_ids, self.sampling.recorded(), self.tokens, asked]
        )
        return hashlib.sha256(text.encode()).hexdigest()[:24]

    @FROZEN_WEIGHTS.on()  # as in the prefill, whose compiled kernels then serve
    @ONE_OFF_TREE.on()
    def score(self, decoder: TreeDecoder, batch_size: int) -> list[Trial]:
        """The trials that the decoder would give, without their times."""
        if self.replayer is None:
            return []
        shares: dict[str, tuple[Drafter | None, TreeBuilder, list[int]]] = {}
        done = 0
        for asked in (call for turn in self.turns for call in split_into_calls(turn, batch_size)):
            decoder.size_tree([q.ids for q in asked], batch_size)
            *_, share = shares.setdefault(repr(decoder.tree), (decoder.head, decoder.tree, []))
            share += range(done, done + len(asked))
            done += len(asked)
        runs: dict[int, list[int]] = {}
        trees = {index: tree for _, tree, share in shares.values() for index in share}
        for head, tree, share in shares.values():
            self._compile(self.replayer, head, tree)
            runs |= self.replayer.runs(head, tree, share)
        return [
            Trial(question, self.texts[i], Timed(list(ids), runs[i], 0.0, 0.0), tree=trees[i])
            for i, (question, ids) in enumerate(self.answered)
        ]

    def _compile(self, replayer: Replayer, head: Drafter | None, tree: TreeBuilder) -> None:
        """On a GPU, compile the kernels of each new kind of head in parallel."""
        model = self.base.model
        if model.device.type != "cuda" or not model.can_capture_step or head is None:
            return
        example = int(replayer.corpus.answer_lengths.argmax())
        is_new = (kind := (type(head), head.options)) not in self._compiled
        if is_new and replayer.corpus.answer_lengths[example] > 1:
            self._compiled.append(kind)
            # It caches no features, since those of a dry run are garbage.
            spare = Replayer(model, replayer.corpus, self.sampling, replayer.seeds, cache_bytes=0)

            def dry_run() -> None:
                spare.step(head, tree, example, 0)

            precompile([dry_run], model.device)
