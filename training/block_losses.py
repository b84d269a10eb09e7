"""The published losses of DSpark, DFlash2 and DSpine. DFlash's is cross-entropy."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.drafters.base import Drafter
from drafthead.drafters.dflash2 import DFlash2
from drafthead.drafters.dspark import DSpark
from drafthead.drafters.dspine import DSpine
from drafthead.drafters.reranking import Reranking
from drafthead.drafters.search import Embed, Roots
from drafthead.drafters.storage.saving import kind_of
from drafthead.errors import InputError
from drafthead.kernels.twins.topk import splitmix64
from drafthead.training.draft import NO_LABEL, Chunk, Draft
from drafthead.training.losses import Loss

Head = TypeVar("Head", bound=Drafter)
Unrolled = Iterator[tuple[Tensor, Any]]
CE_SHARE = 0.1  # the rest is the L1 distance between the two distributions


def _require(head: Drafter, cls: type[Head]) -> Head:
    if not isinstance(head, cls):
        name = cls.__name__.lower()
        raise InputError(f"loss={name} trains only drafter={name}, not {kind_of(head)}.")
    return head


def _ce_and_l1(logits: Tensor, teacher_logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    log_probs = logits.log_softmax(-1)
    l1 = (log_probs.exp() - teacher_logits.softmax(-1)).abs().sum(-1)
    return F.nll_loss(log_probs, labels, reduction="none"), l1


def _scores(head: Reranking, logits: Tensor, queries: Tensor, candidates: Tensor) -> Tensor:
    return logits.gather(1, candidates) + head.gains(queries, candidates)[:, 0]


class DSparkLoss(Loss):
    """0.1 CE + 0.9 L1, and the confidence head's binary CE toward the acceptance rate."""

    def unroll(self, head: Drafter, embed: Embed, roots: Roots, tokens: Tensor) -> Unrolled:
        unrolled = _require(head, DSpark).unroll_for_training(embed, roots, tokens)
        return ((vectors[..., : head.base.hidden_size], vectors[0]) for vectors in unrolled)

    def _output(self, head: Drafter, depth: int) -> Tensor:
        """The bias is added apart, so that the base model's rows get no gradient."""
        return _require(head, DSpark).lm_head

    def __call__(self, drafts: Iterator[Draft]) -> Iterable[Tensor]:
        for draft in drafts:
            head, inputs = _require(draft.head, DSpark), draft.extras
            previous = inputs[:, head.base.hidden_size :]
            ce, l1 = draft.map_chunks(partial(self._terms, head), previous)
            loss = CE_SHARE * ce + (1 - CE_SHARE) * l1
            if head.confidence is not None:
                logit = head.confidence(inputs[:, : head.confidence.in_features])[:, 0].float()
                accepted = (1 - l1.detach() / 2).clamp(0, 1)
                loss = loss + F.binary_cross_entropy_with_logits(logit, accepted, reduction="none")
            yield draft.mean(loss)

    @staticmethod
    def _terms(head: DSpark, chunk: Chunk, previous: Tensor) -> tuple[Tensor, Tensor]:
        logits = chunk.logits + F.linear(previous, head.markov_out)
        return _ce_and_l1(logits, chunk.teacher_logits, chunk.labels)


class DFlash2Loss(Loss):
    """KL, and the selector's CE on the base model's argmax, given the true previous token."""

    def unroll(self, head: Drafter, embed: Embed, roots: Roots, tokens: Tensor) -> Unrolled:
        head = _require(head, DFlash2)
        slots = head.slots(embed, roots, tokens.shape[2])
        queries = head.queries(slots, tokens[..., None])
        return zip(slots[0].unbind(2), queries[0].unbind(1), strict=True)

    def __call__(self, drafts: Iterator[Draft]) -> Iterable[Tensor]:
        for draft in drafts:
            yield draft.mean(draft.map_chunks(partial(self._terms, draft.head), draft.extras))

    @staticmethod
    def _terms(head: Any, chunk: Chunk, queries: Tensor) -> Tensor:
        target = chunk.teacher_logits.log_softmax(-1)
        kl = F.kl_div(chunk.logits.log_softmax(-1), target, reduction="none", log_target=True)
        best, candidates = target.argmax(-1, keepdim=True), chunk.logits.topk(head.top_k).indices
        found = (candidates == best).any(-1, keepdim=True)  # if not, it takes the last place
        candidates = torch.cat([candidates[:, :-1], candidates[:, -1:].where(found, best)], dim=1)
        scores, place = _scores(head, chunk.logits, queries, candidates), candidates == best
        return kl.sum(-1) + F.cross_entropy(scores, place.byte().argmax(-1), reduction="none")


class DSpineLoss(Loss):
    """0.1 CE + 0.9 L1, over the vocabulary and again over the rescored candidates, and alignment.

    Alignment is 1 - cos(each layer's feature, the label's code), times half the batch's mean CE.
    """

    ALIGNMENT, WARM_UP = 0.5, 0.03  # its weight, and the share of the run in which that rises
    GAMMA = 7  # in that mean, depth d weighs exp(-d / GAMMA)
    LEAST_MASS = 1e-4  # candidates that the base model gives less have no L1 term

    def unroll(self, head: Drafter, embed: Embed, roots: Roots, tokens: Tensor) -> Unrolled:
        head = _require(head, DSpine)
        # The curriculum: half the blocks at first, fading out between 1/6 and 1/3 of the run.
        # The draw is a hash of the batch, so a resumed run repeats it.
        share = (2 - 6 * self.progress).clamp(0, 1) / 2
        draw = splitmix64(tokens.sum(), torch.arange(tokens.shape[1], device=tokens.device))
        forced = (draw[None] & 0xFFFF) < share * 0x10000
        layers = list(head.run_layers(embed, roots, tokens.shape[2], (forced, tokens)))
        features = torch.stack([head.readouts[i](x[0]) for i, x in enumerate(layers)], dim=3)
        states = head.norm(layers[-1][0])
        queries = head.queries((states, *layers[-1][1:]), tokens[..., None])
        extras = zip(queries[0].unbind(1), features[0].unbind(1), strict=True)
        return zip(states.unbind(2), extras, strict=True)

    def __call__(self, drafts: Iterator[Draft]) -> Iterable[Tensor]:
        parts, totals = [], []
        for draft in drafts:
            head, (queries, features) = _require(draft.head, DSpine), draft.extras
            ce, loss = draft.map_chunks(partial(self._terms, head), queries)
            labels = draft.labels.clamp(min=0)
            codes = head.code(labels if head.token_ids is None else head.token_ids[labels])
            distance = 1 - F.cosine_similarity(features.float(), codes[:, None], dim=-1)
            parts.append((draft.mean(loss), draft.mean(distance.sum(1) * (draft.labels >= 0))))
            sums = torch.stack([ce.detach().where(draft.mask, 0).sum(), draft.mask.sum()])
            totals.append(sums * math.exp(-draft.depth / self.GAMMA))
        ce, count = torch.stack(totals).sum(0)
        warm_up = (self.progress / self.WARM_UP).clamp(max=1)
        weight = self.ALIGNMENT * warm_up * ce / count.clamp(min=1)
        return [loss + weight * alignment for loss, alignment in parts]

    def _terms(self, head: DSpine, chunk: Chunk, queries: Tensor) -> tuple[Tensor, Tensor]:
        ce, l1 = _ce_and_l1(chunk.logits, chunk.teacher_logits, chunk.labels)
        candidates = chunk.logits.topk(head.top_k).indices
        found, place = (candidates == chunk.labels[:, None]).byte().max(-1)
        teacher = chunk.teacher_logits.log_softmax(-1).gather(1, candidates)
        scores = _scores(head, chunk.logits, queries, candidates)
        again_ce, again_l1 = _ce_and_l1(scores, teacher, place.where(found > 0, NO_LABEL))
        again_l1 = again_l1 * (teacher.exp().sum(-1) > self.LEAST_MASS)
        return ce, CE_SHARE * (ce + again_ce) + (1 - CE_SHARE) * (l1 + again_l1)
