"""The steps that decoding would take to write a given text, found without decoding."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from drafthead.data.corpus import Corpus
from drafthead.data.packing import Packed, rows_in_order
from drafthead.decoding.expansion import Roots
from drafthead.decoding.sampling import Sampling
from drafthead.decoding.trees import TreeBuilder
from drafthead.drafters.base import Drafter, State, reorder
from drafthead.kernels import ops
from drafthead.kernels.mode import CHAINED
from drafthead.kernels.structs import History, Noise, Tree
from drafthead.kernels.twins.top import GOLDEN, _draw
from drafthead.models.base import BaseModel

LOGITS_AT_ONCE = {"cpu": 1 << 24, "cuda": 1 << 29}
KEPT_BYTES = 2 << 30  # of features; those of a longer text are computed again for each tree

# From a row's starts [R]: their trees, and the nodes [R, P] and depth [R] of each accepted path
Draft = Callable[[Tensor], tuple[Tree, Tensor, Tensor]]


def replay(model: BaseModel, head: Drafter, tree: TreeBuilder, corpus: Corpus) -> list[list[int]]:
    """For each example, how many tokens each greedy step gives. The head has the model's dtype."""
    return list(Replayer(model, corpus, kept_bytes=0).runs(head, tree).values())


class Replayer:
    """Scores heads and trees against one text, which the base model reads only once."""

    def __init__(
        self,
        model: BaseModel,
        corpus: Corpus,
        sampling: Sampling | None = None,
        seeds: Sequence[int] = (),  # with which each answer was sampled
        kept_bytes: int = KEPT_BYTES,
    ) -> None:
        self.model, self.corpus, self.seeds = model, corpus, seeds
        self.sampling = sampling or Sampling()
        self._rows = list(rows_in_order(corpus, model.device))
        self._kept: dict[tuple[int, ...], Tensor] = {}
        self._room = kept_bytes

    @torch.no_grad()
    def runs(
        self, head: Drafter | None, tree: TreeBuilder, among: Collection[int] | None = None
    ) -> dict[int, list[int]]:
        """For each example, or those `among`, how many tokens each step gives."""
        wanted = range(len(self.corpus)) if among is None else among
        runs: dict[int, list[int]] = {index: [] for index in wanted}
        device = self.model.device
        at_once = max(LOGITS_AT_ONCE[device.type] // (tree.width * _vocab(head)), 1)
        for number, (examples, row) in enumerate(self._rows):
            spans = self._spans(examples)
            left = {i: span for i, span in spans.items() if i in runs and span}
            if not left or not tree.reach(head):
                runs |= {index: [1] * len(span) for index, span in left.items()}
                continue
            draft = self._drafter(number, head, tree)
            # A CPU pays by the tree, so it drafts only where a step starts, a round at a time.
            # A GPU pays by the launch, so it drafts from every token in one round.
            ahead = 1 if device.type == "cpu" else None
            while left:
                asked = [start for span in left.values() for start in span[:ahead]]
                pieces = torch.tensor(asked, device=row.tokens.device).split(at_once)
                depths = torch.cat([draft(piece)[2] for piece in pieces]).tolist()
                accepted = dict(zip(asked, depths, strict=True))
                for index, span in left.items():
                    while span and span[0] in accepted:
                        runs[index].append(min(accepted[span[0]] + 1, len(span)))
                        span = span[runs[index][-1] :]
                    left[index] = span
                left = {index: span for index, span in left.items() if span}
        return runs

    @torch.no_grad()
    def step(
        self, head: Drafter | None, tree: TreeBuilder, example: int, root: int
    ) -> tuple[Tree, list[int]]:
        """The tree [1, N] that grows from the answer's token `root`, and its accepted nodes."""
        number = next(n for n, (examples, _) in enumerate(self._rows) if example in examples)
        start = self._spans(self._rows[number][0])[example][root]
        starts = torch.tensor([start], device=self.model.device)
        drafted, path, depth = self._drafter(number, head, tree)(starts)
        remaining = int(self.corpus.answer_lengths[example]) - 1 - root
        return drafted, path[0, : min(int(depth), remaining) + 1].tolist()

    def _spans(self, examples: Sequence[int]) -> dict[int, range]:
        """Which of a row's starts belong to each of its examples."""
        counts = self.corpus.answer_lengths[list(examples)] - 1
        ends = np.cumsum(counts).tolist()
        return {i: range(end - n, end) for i, n, end in zip(examples, counts, ends, strict=True)}

    def _features(self, number: int, layers: Sequence[int]) -> Tensor:
        if (features := self._kept.get((number, *layers))) is None:
            row = self._rows[number][1]
            _, features = self.model.forward(row.tokens, row.positions, layers=layers)
            if features.nbytes <= self._room:
                self._kept[number, *layers] = features
                self._room -= features.nbytes
        return features

    def _drafter(self, number: int, head: Drafter | None, tree: TreeBuilder) -> Draft:
        (examples, row), model, reach = self._rows[number], self.model, tree.reach(head)
        state: State = ()
        context, noise = None, self._noise(examples, row)
        if head is not None:
            features = self._features(number, head.layers)
            following = model.embed(row.tokens.roll(-1, 1))
            state, context = head.begin(features, following, row.positions, None)
        # [A, P + 1]: each start's root, and the true tokens after it
        truth = torch.stack([row.tokens[0, row.after(1 + d)[0]] for d in range(reach + 2)], dim=1)

        @CHAINED.on(bool(CHAINED) or model.device.type == "cpu")  # a CPU then packs the weights
        def draft(chosen: Tensor) -> tuple[Tree, Tensor, Tensor]:
            slots, text = row.starts[:, chosen], truth[chosen]
            history = History(row.tokens, slots - row.positions.gather(1, slots), slots + 1)
            own_noise = noise and noise._replace(positions=noise.positions[:, chosen])
            roots = Roots(text[None, :, 0], reorder(state, slots), context, own_noise, history)
            drafted = tree.build(head, model.embed, roots)
            path, _, depth = ops.walk(drafted, text.gather(1, drafted.depths + 1), reach)
            return drafted, path, depth

        return draft

    def _noise(self, examples: Sequence[int], row: Packed) -> Noise | None:
        """The noise for the children of each start's root."""
        if self.sampling.greedy:
            return None
        positions = [
            _offset(self.seeds[index]) + torch.arange(1, len(span) + 1)
            for index, span in self._spans(examples).items()
        ]
        seed = row.tokens.new_zeros(1)
        return Noise(self.sampling.temperature, seed, torch.cat(positions)[None].to(seed.device))


def _vocab(head: Drafter | None) -> int:
    return head.vocab_size if head else 1 << 12  # lookup's scratch is about that much


def _offset(seed: int) -> int:
    """The position from which seed 0 has the noise that `seed` has from position 0.

    A row has one seed, but holds several answers. A seed only picks where its stream starts in
    one cycle of 2**64 states, along which each position moves on by `GOLDEN`.
    """
    own, zero = _draw(torch.tensor([seed, 0]), 0).tolist()
    return ((own - zero) * pow(GOLDEN, -1, 2**64) + 2**63) % 2**64 - 2**63
