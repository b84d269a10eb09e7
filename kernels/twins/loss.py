"""The vocabulary projection with its loss, one chunk of rows at a time."""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.kernels.structs import Teacher

MIX_DECAY = 3.0
CE_SHARE = 0.1  # the rest is the L1 distance between the two distributions
CHUNK_LOGITS = 1 << 25
Read = Callable[[Tensor, Tensor], tuple[Tensor, ...]]
Part = TypeVar("Part")


def vocab_loss(x: Tensor, weight: Tensor, target: Tensor | Teacher, row_weights: Tensor) -> Tensor:
    """The weighted sum over rows of a loss on the logits `x @ weight.T`; x is [R, H].

    With token ids [R] as the target it is cross-entropy; with a teacher, KL(teacher ‖ drafter).
    An adaptive teacher gives `mix * KL + (1 - mix) * TV`. TV is the total variation distance,
    1 - TV is the row's acceptance rate, and `mix = exp(-3 * (1 - TV))` gets no gradient.
    """

    def apply(x: Tensor, rows: slice) -> Tensor:
        own = (
            target._replace(hidden=target.hidden[rows])
            if isinstance(target, Teacher)
            else target[rows]
        )
        return _loss(x[rows], weight, own, row_weights[rows])

    if len(x) <= _chunk_rows(weight):
        return _loss(x, weight, target, row_weights)
    return sum(_each_chunk(apply, x, weight), x.new_zeros((), dtype=torch.float32))


def _chunk_rows(weight: Tensor) -> int:
    return max(CHUNK_LOGITS // len(weight), 1)


def _each_chunk(apply: Callable[[Tensor, slice], Part], x: Tensor, weight: Tensor) -> list[Part]:
    """The backward pass calls `apply` again, so that no chunk's logits are kept."""
    size = _chunk_rows(weight)
    chunks = (slice(start, start + size) for start in range(0, len(x), size))
    return [checkpoint(apply, x, c, use_reentrant=False, preserve_rng_state=False) for c in chunks]


def _loss(x: Tensor, weight: Tensor, target: Tensor | Teacher, row_weights: Tensor) -> Tensor:
    log_q = F.linear(x, weight).float().log_softmax(-1)
    if isinstance(target, Teacher):
        log_p = target.project(target.hidden).detach().float().log_softmax(-1)
        losses = (log_p.exp() * (log_p - log_q)).sum(-1)
        if target.adaptive:
            tv = (log_p.exp() - log_q.exp()).abs().sum(-1) / 2
            mix = torch.exp(-MIX_DECAY * (1 - tv.detach()))
            losses = mix * losses + (1 - mix) * tv
    else:
        losses = -log_q.gather(-1, target[:, None])[:, 0]
    return (losses * row_weights).sum()


def distillation_loss(
    x: Tensor,
    weight: Tensor,
    teacher: Teacher,
    row_weights: Tensor,
    labels: Tensor | None,
    read: Read | None = None,
    frozen: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """`vocab_loss` for block drafters: the loss, then facts about each row, without gradients.

    With `labels` [R] it is 0.1 CE + 0.9 L1, where a negative label has no CE, and the first facts
    are CE, L1 and the teacher's log-sum-exp. With None it is KL. The other facts are what
    `read(logits, teacher's logits)` returns for each chunk, which must not be views of those.
    `frozen` [V, F] holds columns that come before those of `weight`, and get no gradient.
    """

    def apply(x: Tensor, rows: slice) -> tuple[Tensor, ...]:
        logits = F.linear(x[rows, -weight.shape[1] :], weight).float()
        if frozen is not None:
            logits = logits + F.linear(x[rows, : frozen.shape[1]], frozen.detach())
        theirs = teacher.project(teacher.hidden[rows]).detach().float()
        log_q, log_p, facts = logits.log_softmax(-1), theirs.log_softmax(-1), []
        if labels is None:
            losses = (log_p.exp() * (log_p - log_q)).sum(-1)
        else:
            ce = F.nll_loss(log_q, labels[rows].clamp(min=-1), ignore_index=-1, reduction="none")
            l1 = (log_q.exp() - log_p.exp()).abs().sum(-1)
            losses = CE_SHARE * ce + (1 - CE_SHARE) * l1
            facts = [ce.detach(), l1.detach(), theirs.logsumexp(-1)]
        return losses * row_weights[rows], *facts, *(read(logits.detach(), theirs) if read else ())

    losses, *facts = map(torch.cat, zip(*_each_chunk(apply, x, weight), strict=True))
    return losses.sum(), *facts
