"""The published losses of DSpark, DFlash2 and DSpine. DFlash's is cross-entropy.

The terms over the vocabulary are fused, a depth at a time. Those over the candidates take all
depths at once, so that a table of tokens gets one gradient.
"""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.drafters.base import Drafter
from drafthead.drafters.dflash2 import DFlash2
from drafthead.drafters.dspark import DSpark
from drafthead.drafters.dspine import TO_CODE_SCALE, DSpine
from drafthead.drafters.search import Embed, Roots
from drafthead.drafters.storage.saving import kind_of
from drafthead.errors import InputError
from drafthead.kernels import ops
from drafthead.kernels.twins.loss import CE_SHARE
from drafthead.kernels.twins.topk import splitmix64
from drafthead.models.base import BaseModel
from drafthead.training.draft import NO_LABEL, Draft
from drafthead.training.losses import Loss

Head = TypeVar("Head", bound=Drafter)
Unrolled = Iterator[tuple[Tensor, Any]]


def _require(head: Drafter, cls: type[Head]) -> Head:
    if not isinstance(head, cls):
        name = cls.__name__.lower()
        raise InputError(f"loss={name} trains only drafter={name}, not {kind_of(head)}.")
    return head


def _top(logits: Tensor, k: int) -> Tensor:
    return ops.top_tokens(logits[None], k)[1][0]


def _logits_of(candidates: Tensor, vectors: Tensor, output: Tensor) -> Tensor:
    """[R, K], from those rows of `output`, which the backward pass gathers again."""

    def logits(x: Tensor) -> Tensor:
        return (x[:, None] @ F.embedding(candidates, output).mT)[:, 0].float()

    return checkpoint(logits, vectors, use_reentrant=False, preserve_rng_state=False)


def _by_depth(parts: list[tuple[Tensor, ...]]) -> Iterator[Tensor]:
    """Each field of the depths' tuples, as [depth, ...]."""
    return map(torch.stack, zip(*parts, strict=True))


def _cross_entropy(scores: Tensor, places: Tensor) -> Tensor:
    return F.cross_entropy(scores.flatten(0, 1), places.flatten(), reduction="none").view_as(places)


def _means(drafts: list[Draft], values: Tensor) -> Tensor:
    """`Draft.mean` of each depth's values [depth, R]."""
    return torch.stack([draft.mean(x) for draft, x in zip(drafts, values, strict=True)])


class DSparkLoss(Loss):
    """0.1 CE + 0.9 L1, and the confidence head's binary CE toward the acceptance rate."""

    def _check_drafter(self, model: BaseModel, head: Drafter) -> None:
        _require(head, DSpark)

    def _output(self, head: Drafter, depth: int) -> Tensor:
        """Only the bias's columns, so that the base model's get no gradient."""
        return _require(head, DSpark).markov_out

    def __call__(self, drafts: Iterator[Draft]) -> Iterable[Tensor]:
        for draft in drafts:
            head, x = _require(draft.head, DSpark), draft.vectors
            loss, _, l1, _ = draft._distill(draft.labels, frozen=head.lm_head.to(x.dtype))
            if (layer := head.confidence) is not None:
                # The bias is added apart, to avoid the `addmm` of docs/limits.md.
                logit = F.linear(x[:, : layer.in_features], layer.weight)[:, 0].float() + layer.bias
                accepted = (1 - l1 / 2).clamp(0, 1)
                error = F.binary_cross_entropy_with_logits(logit, accepted, reduction="none")
                loss = loss + draft.mean(error)
            yield loss


class DFlash2Loss(Loss):
    """KL, and the selector's CE on the base model's argmax, given the true previous token."""

    def _check_drafter(self, model: BaseModel, head: Drafter) -> None:
        _require(head, DFlash2)

    def unroll(self, head: Drafter, embed: Embed, roots: Roots, tokens: Tensor) -> Unrolled:
        head = _require(head, DFlash2)
        slots = head.slots(embed, roots, tokens.shape[2])
        queries = head.queries(slots, tokens[..., None])
        return ((states, queries[0].transpose(0, 1)) for states in slots[0].unbind(2))

    def __call__(self, drafts: Iterator[Draft]) -> Iterable[Tensor]:
        each = list(drafts)
        head, queries = _require(each[0].head, DFlash2), each[0].extras

        def read(logits: Tensor, teacher_logits: Tensor) -> tuple[Tensor, Tensor]:
            best, candidates = _top(teacher_logits, 1), _top(logits, head.top_k)
            found = (candidates == best).any(-1, keepdim=True)  # if not, it takes the last place
            candidates[:, -1:] = candidates[:, -1:].where(found, best)
            return candidates, (candidates == best).byte().argmax(-1)

        def terms(draft: Draft) -> tuple[Tensor, ...]:
            kl, candidates, places = draft._distill(None, read)
            return kl, candidates, places, _logits_of(candidates, draft.vectors, draft.output)

        kl, candidates, places, logits = _by_depth([terms(draft) for draft in each])
        scores = logits + head.gains(queries, candidates)[:, :, 0]
        return kl + _means(each, _cross_entropy(scores, places))


class DSpineLoss(Loss):
    """0.1 CE + 0.9 L1, over the vocabulary and again over the rescored candidates, and alignment.

    Alignment is 1 - cos(each layer's feature, the label's code), times half the batch's mean CE.
    """

    ALIGNMENT, WARM_UP = 0.5, 0.03  # its weight, and the share of the run in which that rises
    GAMMA = 7  # in that mean, depth d weighs exp(-d / GAMMA)
    LEAST_MASS = 1e-4  # candidates that the base model gives less have no L1 term

    def _check_drafter(self, model: BaseModel, head: Drafter) -> None:
        _require(head, DSpine)

    def unroll(self, head: Drafter, embed: Embed, roots: Roots, tokens: Tensor) -> Unrolled:
        head = _require(head, DSpine)
        # The curriculum: half the blocks at first, fading out between 1/6 and 1/3 of the run.
        # The draw is a hash of the batch, so a resumed run repeats it.
        share = (2 - 6 * self.progress).clamp(0, 1) / 2
        draw = splitmix64(tokens.sum(), torch.arange(tokens.shape[1], device=tokens.device))
        forced = (draw[None] & 0xFFFF) < share * 0x10000
        layers = list(head.run_layers(embed, roots, tokens.shape[2], (forced, tokens)))
        features = (head.readouts[i](x[0]) for i, x in enumerate(layers))
        scaled = torch.stack([ops.rms_norm(f, None, TO_CODE_SCALE.eps) for f in features])
        directions = scaled.sum(0)[0].transpose(0, 1) / head.code_norm  # the unit features' sum
        states = head.norm(layers[-1][0])
        # The keys are the output's rows, so a candidate's score is the logit of this sum.
        rescoring = states + head.queries((states, *layers[-1][1:]), tokens[..., None])[..., 0, :]
        extras = ((vectors, directions) for vectors in rescoring[0].unbind(1))
        return zip(states.unbind(2), extras, strict=True)

    def __call__(self, drafts: Iterator[Draft]) -> Iterable[Tensor]:
        each = list(drafts)
        head, directions = _require(each[0].head, DSpine), each[0].extras[1]

        def read(logits: Tensor, teacher_logits: Tensor) -> tuple[Tensor, Tensor]:
            candidates = _top(logits, head.top_k)
            return candidates, teacher_logits.gather(1, candidates).float()

        def terms(draft: Draft) -> tuple[Tensor, ...]:
            loss, ce, _, lse, candidates, teacher = draft._distill(draft.labels, read)
            scores = _logits_of(candidates, draft.extras[0], draft.output)
            return loss, ce, candidates, scores, teacher - lse[:, None], draft.labels, draft.mask

        loss, ce, candidates, scores, teacher, labels, mask = _by_depth([terms(d) for d in each])
        found, places = (candidates == labels[..., None]).byte().max(-1)
        again_ce = _cross_entropy(scores, places.where(found > 0, NO_LABEL))
        again_l1 = (scores.softmax(-1) - teacher.softmax(-1)).abs().sum(-1)
        again_l1 = again_l1 * (teacher.exp().sum(-1) > self.LEAST_MASS)

        rows = labels.clamp(min=0)
        codes = head.code(rows if head.token_ids is None else head.token_ids[rows])
        cosines = (directions * F.normalize(codes, dim=-1)).sum(-1)
        distance = (len(head.blocks) - cosines) * (labels >= 0)
        decay = torch.exp(-torch.arange(len(each), device=ce.device) / self.GAMMA)
        total, count = ((x.sum(1) * decay).sum() for x in (ce.where(mask, 0), mask))
        warm_up = (self.progress / self.WARM_UP).clamp(max=1)
        weight = self.ALIGNMENT * warm_up * total / count.clamp(min=1)
        again = CE_SHARE * again_ce + (1 - CE_SHARE) * again_l1
        return loss + _means(each, again + weight * distance)
