"""The vocabulary projection with its loss, one chunk of rows at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from drafthead.kernels.structs import Teacher

MIX_DECAY = 3.0
CHUNK_LOGITS = 1 << 25


def vocab_loss(x: Tensor, weight: Tensor, target: Tensor | Teacher, row_weights: Tensor) -> Tensor:
    """The weighted sum over rows of a loss on the logits `x @ weight.T`; x is [R, H].

    With token ids [R] as the target it is cross-entropy; with a teacher, KL(teacher ‖ drafter).
    An adaptive teacher gives `mix * KL + (1 - mix) * TV`. TV is the total variation distance,
    1 - TV is the row's acceptance rate, and `mix = exp(-3 * (1 - TV))` gets no gradient.
    """
    chunk = max(CHUNK_LOGITS // len(weight), 1)
    if len(x) <= chunk:
        return _loss(x, weight, target, row_weights)
    total = x.new_zeros((), dtype=torch.float32)
    for start in range(0, len(x), chunk):  # the backward pass recomputes each chunk's logits
        rows = slice(start, start + chunk)
        chunk_target = (
            target._replace(hidden=target.hidden[rows])
            if isinstance(target, Teacher)
            else target[rows]
        )
        total = total + checkpoint(
            _loss,
            x[rows],
            weight,
            chunk_target,
            row_weights[rows],
            use_reentrant=False,
            preserve_rng_state=False,
        )
    return total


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
