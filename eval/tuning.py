"""Finding the fastest tree: tokens per step from replay, over the measured cost of a step."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from drafthead.data.corpus import Corpus
from drafthead.decoding.decoder import TreeDecoder
from drafthead.decoding.trees import MAX_NODES, MAX_WIDTH, make_tree
from drafthead.drafters.base import Drafter
from drafthead.errors import InputError, require_count
from drafthead.eval.metrics import tokens_per_step
from drafthead.eval.replay.replayer import Replayer
from drafthead.models.cache import MAX_DEPTH
from drafthead.models.loading.pretrained import Pretrained

Sizes = tuple[int, int, int]  # nodes, width, depth
PLAIN: Sizes = (1, 1, 1)
WARM_UP_TOKENS = 2
PATIENCE = 2  # larger trees that are tried after the best so far


@dataclass(frozen=True)
class TuneSettings:
    """See configs/tune.yaml."""

    batch_sizes: Sequence[int]
    nodes: Sequence[int]
    tokens: int
    repeats: int

    def __post_init__(self) -> None:
        for name in ("batch_sizes", "nodes"):
            given = getattr(self, name)
            values = given if isinstance(given, list | tuple) else [given]
            if not values:
                raise InputError(f"tune.{name} needs at least one number.")
            for value in values:
                limits = (2, MAX_NODES) if name == "nodes" else ()
                require_count(f"Each of tune.{name}", value, *limits)
            object.__setattr__(self, name, sorted(set(values)))
        require_count("tune.tokens", self.tokens, least=2)
        require_count("tune.repeats", self.repeats)


@dataclass(frozen=True)
class Candidate:
    sizes: Sizes
    tokens_per_step: float
    step_seconds: float

    @property
    def rate(self) -> float:
        """Tokens per second, in each row of the batch."""
        return self.tokens_per_step / self.step_seconds


def search(
    measure: Callable[[Sizes], Candidate], usual: Iterable[Sizes], most_width: int, most_depth: int
) -> list[Candidate]:
    """Plain decoding, rising node counts, then other depths and widths at the best count."""
    tried = {PLAIN: measure(PLAIN)}

    def best() -> Candidate:
        return max((c for c in tried.values() if c.sizes != PLAIN), key=lambda c: c.rate)

    def attempt(nodes: int, width: int, depth: int) -> bool:
        """Whether this tree is new, and the best so far."""
        sizes = nodes, min(width, most_width, nodes - 1), min(depth, most_depth, nodes - 1)
        if min(sizes) < 1 or sizes in tried:
            return False
        tried[sizes] = measure(sizes)
        return best().sizes == sizes

    misses = 0
    for sizes in usual:
        if (misses := 0 if attempt(*sizes) else misses + 1) == PATIENCE:
            break
    moves: list[Callable[[int, int], tuple[int, int]]] = [
        lambda width, depth: (width, depth - 1),
        lambda width, depth: (width, depth + 1),
        lambda width, depth: (width // 2, depth),
        lambda width, depth: (width * 2, depth),
    ]
    for move in moves:
        while attempt(best().sizes[0], *move(*best().sizes[1:])):
            pass
    return list(tried.values())


class Tuner:
    """The corpus holds the base model's own greedy answers."""

    def __init__(
        self,
        base: Pretrained,
        head: Drafter,
        lookup: bool,
        corpus: Corpus,
        settings: TuneSettings,
        invariant: bool = False,
    ) -> None:
        self.base, self.lookup, self.settings = base, lookup, settings
        self.invariant = invariant
        self.head = head.for_decoding(base.model)  # frozen once, for all the trees
        self.replayer = Replayer(base.model, corpus)
        self._acceptance: dict[Sizes, float] = {}  # which no batch size changes
        # Steps are timed in the middle of the longer answers, which leave most to decode.
        longer = np.argsort(-corpus.answer_lengths, kind="stable")[: (len(corpus) + 1) // 2]
        texts = [[*p, *a[: len(a) // 2 - 1]] for p, a in map(corpus.example, longer.tolist())]
        typical = statistics.median(map(len, texts))
        self.prompts = sorted(texts, key=lambda text: abs(len(text) - typical))
        self.text_length = int(typical)

    def candidates(self, batch_size: int) -> list[Candidate]:
        head, device = self.head, self.base.model.device
        trees = [make_tree({"nodes": nodes}, device, head) for nodes in self.settings.nodes]
        return search(
            lambda sizes: self._measure(sizes, batch_size),
            [(tree.nodes, tree.width, tree.depth) for tree in trees],
            min(head.vocab_size, MAX_WIDTH),
            head.max_depth or MAX_DEPTH,
        )

    def _measure(self, sizes: Sizes, batch_size: int) -> Candidate:
        tree = dict(zip(("nodes", "width", "depth"), sizes, strict=True))
        flags: Any = {"allow_other_base": True, "lookup": self.lookup, "invariant": self.invariant}
        decoder = TreeDecoder(self.base, self.head, tree, **flags)
        if sizes not in self._acceptance:
            runs = self.replayer.runs(decoder.head, decoder.tree).values()
            self._acceptance[sizes] = tokens_per_step([run for answer in runs for run in answer])
        prompts = list(itertools.islice(itertools.cycle(self.prompts), batch_size))

        def step_seconds(tokens: int) -> float:
            decoder.reset_prefix_cache()
            results = decoder.generate(prompts, max_new_tokens=tokens, batch_size=batch_size)
            return decoder.scheduler.timing.decode / max(1, *(result.steps for result in results))

        step_seconds(WARM_UP_TOKENS)
        times = [step_seconds(self.settings.tokens) for _ in range(self.settings.repeats)]
        return Candidate(sizes, self._acceptance[sizes], statistics.median(times))
