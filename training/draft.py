"""What a loss gets for one depth, and the ways to its logits, which never all exist at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.data.packing import Packed
from drafthead.drafters.base import Drafter
from drafthead.kernels import ops
from drafthead.kernels.structs import Teacher
from drafthead.kernels.twins.loss import CHUNK_LOGITS, Read
from drafthead.models.base import Projection

NO_LABEL = -100  # what `F.cross_entropy` ignores


@dataclass(frozen=True)
class Targets:
    """What the depths of one batch share."""

    batch: Packed
    hidden: Tensor  # [1, T, H]: the base model's final states
    project: Projection  # the base model's LM head, over the draft vocabulary
    draft_ids: Tensor  # for each of the base model's tokens; NO_LABEL where it has none
    needs_labels: bool
    token_counts: Tensor | None  # [depth]: the rows that count, over all of a step's micro-batches


@dataclass
class Chunk:
    """Some rows of a `Draft`. Logits are computed when they are first read."""

    vectors: Tensor
    teacher: Tensor
    labels: Tensor
    _output: Tensor
    _project: Projection

    @cached_property
    def logits(self) -> Tensor:
        return F.linear(self.vectors, self._output).float()

    @cached_property
    def teacher_logits(self) -> Tensor:
        return self._project(self.teacher).detach().float()


@dataclass
class Draft:
    """The R drafts of a batch at one depth. `dataclasses.replace` gives one with other vectors."""

    depth: int
    head: Drafter
    vectors: Tensor  # [R, E]
    output: Tensor  # [V, E], over the draft vocabulary
    extras: Any  # from `Loss.unroll`
    _targets: Targets

    @property
    def tokens(self) -> Tensor:
        """[R]: the true token before the one to predict, as the base model's id."""
        return self._at(self._targets.batch.tokens, 1)

    @cached_property
    def labels(self) -> Tensor:
        """[R]: the token to predict, as a row of `output`, or NO_LABEL if it has none."""
        return self._targets.draft_ids[self._at(self._targets.batch.tokens, 2)]

    @property
    def teacher(self) -> Tensor:
        """[R, H]: the final states from which the base model predicts that token."""
        return self._at(self._targets.hidden, 1)

    @cached_property
    def mask(self) -> Tensor:
        """[R]: the rows that count. The others are padding, or past the end of their answer."""
        mask = self._targets.batch.remaining[0] > self.depth
        return mask & (self.labels >= 0) if self._targets.needs_labels else mask

    def mean(self, values: Tensor) -> Tensor:
        """Of the `values` [R] that count; with several micro-batches, this one's share of it."""
        if values.shape != self.mask.shape:
            raise ValueError(f"mean takes one value for each row, not {tuple(values.shape)}.")
        return (values.where(self.mask, 0) * self._row_weights()).sum()

    def cross_entropy(self, weights: Tensor | None = None) -> Tensor:
        """The fused `mean` of cross-entropy times `weights` [R], which get no gradient."""
        weights = self._row_weights(weights)
        if not self._targets.needs_labels:
            weights = weights * (self.labels >= 0)
        return ops.vocab_loss(self.vectors, self.output, self.labels.clamp(min=0), weights)

    def kl(self, weights: Tensor | None = None, adaptive: bool = False) -> Tensor:
        """The same for KL(base model ‖ head); if `adaptive`, mixed with total variation."""
        teacher = Teacher(self.teacher, self._targets.project, adaptive)
        return ops.vocab_loss(self.vectors, self.output, teacher, self._row_weights(weights))

    def map_chunks(self, formula: Callable[..., Any], *rows: Tensor) -> Any:
        """Join `formula(chunk, *rows)` over the chunks: a tensor [R, ...], or a tuple of them.

        The backward pass calls `formula` again, so it must depend on its arguments alone.
        """

        def apply(vectors: Tensor, teacher: Tensor, labels: Tensor, *own: Tensor) -> Any:
            chunk = Chunk(vectors, teacher, labels, self.output, self._targets.project)
            return formula(chunk, *own)

        size = max(CHUNK_LOGITS // len(self.output), 1)
        split = (x.split(size) for x in (self.vectors, self.teacher, self.labels, *rows))
        parts = [
            checkpoint(apply, *chunk, use_reentrant=False, preserve_rng_state=False)
            for chunk in zip(*split, strict=True)
        ]
        if isinstance(parts[0], Tensor):
            return torch.cat(parts)
        return tuple(map(torch.cat, zip(*parts, strict=True)))

    def _distill(
        self, labels: Tensor | None, read: Read | None = None, frozen: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """`ops.distillation_loss`, as a `mean`."""
        teacher, weights = Teacher(self.teacher, self._targets.project), self._row_weights()
        x, output = self.vectors, self.output
        return ops.distillation_loss(x, output, teacher, weights, labels, read, frozen)

    def _at(self, values: Tensor, offset: int) -> Tensor:
        return values[0, self._targets.batch.after(offset + self.depth)[0]]

    def _row_weights(self, weights: Tensor | None = None) -> Tensor:
        token_counts = self._targets.token_counts
        total = self.mask.sum() if token_counts is None else token_counts[self.depth]
        shares = self.mask / total.clamp(min=1)
        return shares if weights is None else shares * weights.detach().where(self.mask, 0)
