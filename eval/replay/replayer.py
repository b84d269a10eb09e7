"""The steps that decoding would take to write a given text, found without decoding."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drafthead.data.corpus import Corpus
from drafthead.data.packing import Packed, pack
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.tracing.draft_ranks import draft_ranks
from drafthead.decoding.trees import TreeBuilder
from drafthead.drafters.base import Drafter, call_begin
from drafthead.drafters.search import Roots, State, reorder
from drafthead.eval.replay import pruning
from drafthead.kernels import ops
from drafthead.kernels.modes import FROZEN_WEIGHTS
from drafthead.kernels.structs import History, Noise, Tree
from drafthead.kernels.twins.topk import GOLDEN, splitmix64
from drafthead.models.base import BaseModel


class Limits(NamedTuple):
    batch_tokens: int  # of the examples that are drafted together
    logits: int  # the most that one call materializes
    every_token: bool  # draft from all of a batch's tokens at once, or only where a step starts


# A CPU's time grows with the number of trees; a GPU's with launches and with shapes to compile.
LIMITS = {"cpu": Limits(4096, 1 << 22, False), "cuda": Limits(16384, 1 << 29, True)}
CACHE_BYTES = 2 << 30  # of features; those of a longer text are computed again for each tree

# From a batch's starts [R]: their trees, and the nodes [R, P] and depth [R] of each accepted path
Draft = Callable[[Tensor], tuple[Tree, Tensor, Tensor]]


class StepEnd(NamedTuple):
    example: int
    root: int  # the step's, as an index in the answer
    accepted: int  # nodes


class PackedBatch(NamedTuple):
    text: Packed
    spans: dict[int, range]  # which of its starts belong to each of its examples


def replay(model: BaseModel, head: Drafter, tree: TreeBuilder, corpus: Corpus) -> list[list[int]]:
    """For each example, how many tokens each greedy step gives. The head has the model's dtype."""
    return list(Replayer(model, corpus, cache_bytes=0).runs(head, tree).values())


class Replayer:
    """Scores heads and trees against one text, with one base-model forward pass over it."""

    def __init__(
        self,
        model: BaseModel,
        corpus: Corpus,
        sampling: Sampling | None = None,
        seeds: Sequence[int] = (),  # with which each answer was sampled
        cache_bytes: int = CACHE_BYTES,
        limits: Limits | None = None,  # by default, the device's
    ) -> None:
        self.model, self.corpus, self.seeds = model, corpus, seeds
        self.sampling, self.limits = sampling or Sampling(), limits or LIMITS[model.device.type]
        self._batches = _pack_batches(corpus, self.limits.batch_tokens, model.device)
        self._noises = [self._noise(batch) for batch in self._batches]
        self._feature_cache: dict[tuple[int, ...], Tensor] = {}
        self._cache_bytes = cache_bytes
        self._begun: tuple[object, tuple[State, Any]] | None = None

    @property
    def nbytes(self) -> int:
        return sum(features.nbytes for features in self._feature_cache.values())

    @torch.no_grad()
    def runs(
        self, head: Drafter | None, tree: TreeBuilder, among: Collection[int] | None = None
    ) -> dict[int, list[int]]:
        """For each example, or those `among`, how many tokens each step gives."""
        wanted = range(len(self.corpus)) if among is None else among
        runs: dict[int, list[int]] = {index: [] for index in wanted}
        ahead = None if self.limits.every_token else 1
        prune = not self.limits.every_token and pruning.applies(tree, head)
        width = pruning.NARROW if prune else tree.width  # about what is left of it
        for number, batch in enumerate(self._batches):
            left = {i: span for i, span in batch.spans.items() if i in runs and span}
            if not left or not tree.reach(head):
                runs |= {index: [1] * len(span) for index, span in left.items()}
                continue
            draft = self._drafter(number, head, tree, prune)
            while left:
                asked = [start for span in left.values() for start in span[:ahead]]
                chunks = self._chunks(asked, head, tree.nodes, width)
                depths = torch.cat([draft(chunk)[2] for chunk in chunks])
                accepted = dict(zip(asked, depths.tolist(), strict=False))
                for index, span in left.items():
                    while span and span[0] in accepted:
                        runs[index].append(min(accepted[span[0]] + 1, len(span)))
                        span = span[runs[index][-1] :]
                    left[index] = span
                left = {index: span for index, span in left.items() if span}
        return runs

    @torch.no_grad()
    def accepted(self, head: Drafter, tree: TreeBuilder) -> list[list[int]]:
        """For each example, the drafts that a step would accept from each token but the last."""
        found: dict[int, list[int]] = {}
        for number, batch in enumerate(self._batches):
            depths: list[int] = []
            if starts := list(range(sum(map(len, batch.spans.values())))):
                draft = self._drafter(number, head, tree)
                chunks = self._chunks(starts, head, tree.nodes, tree.width)
                depths = torch.cat([draft(chunk)[2] for chunk in chunks]).tolist()
            found |= {index: depths[span.start : span.stop] for index, span in batch.spans.items()}
        return list(found.values())

    @torch.no_grad()
    def step(
        self, head: Drafter | None, tree: TreeBuilder, example: int, root: int
    ) -> tuple[Tree, list[int]]:
        """The tree [1, N] that grows from the answer's token `root`, and its accepted nodes."""
        number, batch = next(
            (n, batch) for n, batch in enumerate(self._batches) if example in batch.spans
        )
        span = batch.spans[example]
        # As many as `runs` asks for, so that the kernels which it has compiled serve.
        copies = batch.text.starts.shape[1] if self.limits.every_token else 1
        chunk = self._chunks([span[root]] * copies, head, tree.nodes, tree.width)[0]
        drafted, path, depth = self._drafter(number, head, tree)(chunk)
        accepted = path[0, : min(int(depth[0]), len(span) - root) + 1].tolist()
        return Tree(*(field[:1] for field in drafted[:5])), accepted

    @torch.no_grad()
    @FROZEN_WEIGHTS.on()
    def ranks(self, head: Drafter, ends: Sequence[StepEnd], most: int) -> dict[StepEnd, int]:
        """For each step, the `draft_ranks` of the token after its accepted path."""
        found: dict[StepEnd, int] = {}
        ends = sorted(ends, key=lambda end: end.accepted)  # so few chunks go deep
        for number, batch in enumerate(self._batches):
            if not (left := [end for end in ends if end.example in batch.spans]):
                continue
            starts = [batch.spans[end.example][end.root] for end in left]
            roots_at = self._roots(number, head, left[-1].accepted)
            for chunk in self._chunks(starts, head, 1, 1):
                own, left = left[: len(chunk)], left[len(chunk) :]
                if own:  # or else the chunk is padding
                    roots, text = roots_at(chunk)
                    text = text[None, :, 1 : own[-1].accepted + 2]
                    ranks = draft_ranks(head, self.model.embed, roots, text, most)[0].tolist()
                    found |= {end: row[end.accepted] for end, row in zip(own, ranks, strict=False)}
        return found

    def _chunks(
        self, starts: list[int], head: Drafter | None, nodes: int, width: int
    ) -> list[Tensor]:
        """The starts of each call. On a GPU the last is repeated, so that all have one shape."""
        logits = head.values_per_root(width) if head else width << 12  # or lookup's scratch
        most = max(self.limits.logits // max(logits, 4 * nodes**2), 1)  # or a mask's
        calls = math.ceil(len(starts) / most)
        if self.limits.every_token:  # Triton compiles anew for what is not a multiple of 16
            starts = starts + starts[-1:] * (-len(starts) % (calls * min(most, 16)))
        return list(torch.tensor(starts, device=self.model.device).tensor_split(calls))

    def _features(self, number: int, layers: Sequence[int]) -> Tensor:
        if (features := self._feature_cache.get((number, *layers))) is None:
            text, spans = self._batches[number]
            # On a CPU, attention is quadratic in the packed length, so each example runs alone.
            apart = self.corpus.lengths[list(spans)].tolist()
            sizes = apart if text.tokens.is_cpu else [sum(apart)]
            parts = zip(text.tokens.split(sizes, 1), text.positions.split(sizes, 1), strict=True)
            features = torch.cat([self.model.forward(*p, layers=layers)[1] for p in parts], 1)
            if self.nbytes + features.nbytes <= self._cache_bytes:
                self._feature_cache[number, *layers] = features
        return features

    def _begin(self, number: int, head: Drafter | None) -> tuple[State, Any]:
        """The head's states and context. The latest batch's are cached."""
        if head is None:
            return (), None
        if self._begun is None or self._begun[0] != (number, head):
            batch, self._begun = self._batches[number].text, None
            features = self._features(number, head.layers)
            text = batch.tokens, batch.tokens.roll(-1, 1), batch.positions
            self._begun = (number, head), call_begin(head, self.model.embed, features, *text)
        return self._begun[1]

    def _roots(
        self, number: int, head: Drafter | None, reach: int
    ) -> Callable[[Tensor], tuple[Roots, Tensor]]:
        """From some of a batch's starts [R]: their roots, and the text [R, reach + 2] from each."""
        batch = self._batches[number].text
        (state, context), noise = self._begin(number, head), self._noises[number]
        after = batch.starts.T + torch.arange(1, reach + 3, device=self.model.device)
        truth = batch.tokens[0, after.clamp(max=batch.tokens.shape[1] - 1)]

        def roots_at(chosen: Tensor) -> tuple[Roots, Tensor]:
            slots, text = batch.starts[:, chosen], truth[chosen]
            history = History(batch.tokens, slots - batch.positions.gather(1, slots), slots + 1)
            own_noise = noise and noise._replace(positions=noise.positions[:, chosen])
            return Roots(text[None, :, 0], reorder(state, slots), context, own_noise, history), text

        return roots_at

    def _drafter(
        self, number: int, head: Drafter | None, tree: TreeBuilder, prune: bool = False
    ) -> Draft:
        model, reach = self.model, tree.reach(head)
        frozen = bool(FROZEN_WEIGHTS) or model.device.type == "cpu"  # a CPU then packs the weights
        with FROZEN_WEIGHTS.on(frozen):
            roots_at = self._roots(number, head, reach)

        @FROZEN_WEIGHTS.on(frozen)
        def draft(chosen: Tensor) -> tuple[Tree, Tensor, Tensor]:
            roots, text = roots_at(chosen)
            if prune and head is not None:
                drafted = pruning.build(tree, head, model.embed, roots, text)
            else:
                drafted = tree.build(head, model.embed, roots)
            path, _, depth = ops.accept_path(drafted, text.gather(1, drafted.depths + 1), reach)
            return drafted, path, depth

        return draft

    def _noise(self, batch: PackedBatch) -> Noise | None:
        """The noise for the children of each start's root."""
        if self.sampling.greedy:
            return None
        positions = [
            _offset(self.seeds[index]) + torch.arange(1, len(span) + 1)
            for index, span in batch.spans.items()
        ]
        seed = batch.text.tokens.new_zeros(1)
        temperature = torch.full_like(seed, self.sampling.temperature, dtype=torch.float32)
        return Noise(temperature, seed, torch.cat(positions)[None].to(seed.device))


def _pack_batches(corpus: Corpus, tokens: int, device: torch.device) -> list[PackedBatch]:
    """Of similar lengths, since a short last batch would need kernels of its own."""
    lengths, batches = corpus.lengths, []
    places = (lengths.cumsum() - lengths) * math.ceil(lengths.sum() / tokens) // lengths.sum()
    for examples in (np.flatnonzero(places == place).tolist() for place in np.unique(places)):
        counts = (corpus.answer_lengths[examples] - 1).tolist()
        ends = np.cumsum(counts).tolist()
        spans = {i: range(end - n, end) for i, n, end in zip(examples, counts, ends, strict=True)}
        batches.append(PackedBatch(pack(corpus, examples).to(device), spans))
    return batches


def _offset(seed: int) -> int:
    """The position from which seed 0 has the noise that `seed` has from position 0.

    A batch has one seed, but holds several answers. A seed only picks where its stream starts in
    one cycle of 2**64 states, along which each position moves on by `GOLDEN`.
    """
    own, zero = splitmix64(torch.tensor([seed, 0]), 0).tolist()
    return ((own - zero) * pow(GOLDEN, -1, 2**64) + 2**63) % 2**64 - 2**63
