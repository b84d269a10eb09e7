"""The loss interface, and the built-in losses."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from drafthead.classes import construct, import_class
from drafthead.drafters.base import Drafter
from drafthead.drafters.search import Embed, Roots
from drafthead.errors import InputError, require_count, require_number
from drafthead.models.base import BaseModel
from drafthead.training.draft import Draft


class Loss(ABC):
    """The formula that training minimizes. A subclass takes its options as keywords.

    On a GPU it is captured in a CUDA graph, so it reads no value on the host.
    """

    needs_labels = False  # if true, `draft.mask` omits tokens that the draft vocabulary lacks
    progress: Tensor  # []: from 0 to 1 over the run, on the model's device

    @abstractmethod
    def __call__(self, drafts: Iterator[Draft]) -> Iterable[Tensor]:
        """A scalar for each depth. A depth is unrolled when it is taken from `drafts`."""

    def unroll(
        self, head: Drafter, embed: Embed, roots: Roots, tokens: Tensor
    ) -> Iterator[tuple[Tensor, Any]]:
        """For each depth, the vectors [1, R, E], and anything to pass on as `draft.extras`."""
        return ((vectors, None) for vectors in head.unroll_for_training(embed, roots, tokens))

    def _check_drafter(self, model: BaseModel, head: Drafter) -> None:
        """Refuse a head that it cannot train. The head need not be attached yet."""
        return

    def _output(self, head: Drafter, depth: int) -> Tensor:
        """The matrix that a `Draft` gets."""
        return head.output(depth)


class CrossEntropy(Loss):
    needs_labels = True

    def __call__(self, drafts: Iterator[Draft]) -> Iterable[Tensor]:
        return (draft.cross_entropy() for draft in drafts)


class KL(Loss):
    def __call__(self, drafts: Iterator[Draft]) -> Iterable[Tensor]:
        return (draft.kl() for draft in drafts)


class Adaptive(Loss):
    def __call__(self, drafts: Iterator[Draft]) -> Iterable[Tensor]:
        return (draft.kl(adaptive=True) for draft in drafts)


class KLWithRegression(Loss):
    """KL, plus `weight` times the share of the teacher's variance that the vectors miss."""

    def __init__(self, weight: float) -> None:
        require_number("loss.weight", weight, zero=True)
        self.weight = weight

    def _check_drafter(self, model: BaseModel, head: Drafter) -> None:
        attached = copy.deepcopy(head).to(model.device)
        attached.attach(model)
        if (width := attached.output(0).shape[1]) != model.spec.hidden_size:
            raise InputError(
                "loss=regression needs a drafter whose vectors are as wide as the base model's "
                f"states, {model.spec.hidden_size}, not {width}."
            )

    def __call__(self, drafts: Iterator[Draft]) -> Iterable[Tensor]:
        for draft in drafts:
            vectors, teacher = draft.vectors, draft.teacher
            error = draft.mean((vectors - teacher).float().square().mean(-1))
            shares = (draft.mask / draft.mask.sum().clamp(min=1))[:, None]
            centred = teacher - (shares * teacher).sum(0)
            variance = (shares * centred.square()).sum(0).mean()
            yield draft.kl() + self.weight * error / variance.where(variance > 0, torch.inf)


KINDS: dict[str | None, type[Loss]] = {"ce": CrossEntropy, "kl": KL, "adaptive": Adaptive}


@dataclass(frozen=True)
class LossSettings:
    """See configs/loss/. A `_target_` takes the place of `kind`, and gets the `options`."""

    kind: str | None
    depth: int
    depth_decay: float
    anchors: int | None = None
    _target_: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_count("loss.depth", self.depth, most=32)
        require_number("loss.depth_decay", self.depth_decay)
        if self.anchors is not None:
            require_count("loss.anchors", self.anchors)
        self.build()  # so that a mistake shows before the data is made

    def build(self) -> Loss:
        if self._target_ is not None:
            return construct(import_class(str(self._target_), Loss, "loss"), "loss", self.options)
        if self.kind not in list(KINDS):
            raise InputError(f"loss.kind must be one of ce, kl, adaptive, not {self.kind!r}.")
        return KINDS[self.kind]()
