"""The vocabulary projection and its loss, a slab of rows at a time.

One kernel reads a slab's logits and overwrites them with their gradient, `softmax - target`, which
at once becomes the gradients of x and the weight. So nothing the size of rows times vocabulary
is held, and no product is computed twice.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import as_rows, compute_dtype, padded
from drafthead.kernels.structs import Teacher

SLAB_LOGITS = 1 << 26


@triton.jit
def _log_sum_exp(logits: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    top, total = -1e30, 0.0
    for start in range(0, VOCAB, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(logits + cols, cols < VOCAB, -float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    return top + tl.log(total)


@triton.jit
def _loss_and_gradient(
    logits: tl.tensor, teacher: tl.tensor, targets: tl.tensor, row_weights: tl.tensor,
    losses: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    weight = tl.load(row_weights + row)
    normalizer = _log_sum_exp(logits, VOCAB, BLOCK)
    if teacher is not None:
        teacher += row * VOCAB
        teacher_normalizer = _log_sum_exp(teacher, VOCAB, BLOCK)
    else:
        target = tl.load(targets + row)
    loss = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        inside = cols < VOCAB
        log_q = tl.load(logits + cols, inside, 0.0).to(tl.float32) - normalizer
        if teacher is not None:
            log_p = tl.load(teacher + cols, inside, 0.0).to(tl.float32) - teacher_normalizer
            p = tl.where(inside, tl.exp(log_p), 0.0)
            loss += p * (log_p - log_q)
        else:
            p = tl.where(cols == target, 1.0, 0.0)
            loss -= p * log_q
        tl.debug_barrier()  # every thread has read the logits that are now overwritten
        tl.store(logits + cols, (tl.exp(log_q) - p) * weight, inside)
    tl.store(losses + row, tl.sum(loss) * weight)


class _VocabLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, target: Tensor | Teacher, row_weights: Tensor
    ) -> Tensor:
        vocab, narrow = len(weight), weight.to(x.dtype)
        # The largest weight is taken out, or a mean over many rows would underflow in fp16.
        scale = row_weights.abs().max().float().clamp(min=1e-30)
        row_weights = row_weights.float() / scale
        losses, dx = torch.empty_like(row_weights), x.new_empty(x.shape)
        dw = weight.new_zeros(weight.shape, dtype=torch.float32)
        block, slab = min(padded(vocab), 4096), max(SLAB_LOGITS // vocab // 128 * 128, 128)
        for start in range(0, len(x), slab):
            rows = slice(start, start + slab)
            logits = x[rows] @ narrow.T
            teacher, tokens = None, None
            if isinstance(target, Teacher):
                teacher = target.project(target.hidden[rows]).contiguous()
            else:
                tokens = target[rows].contiguous()
            _loss_and_gradient[(len(logits),)](
                logits, teacher, tokens, row_weights[rows], losses[rows], vocab, block, num_warps=8
            )
            torch.mm(logits, narrow, out=dx[rows])
            dw += logits.T @ x[rows]
        ctx.save_for_backward(dx, dw, scale)
        return losses.sum() * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx, dw, scale = ctx.saved_tensors
        return dx * (grad * scale), dw * (grad * scale), None, None


def vocab_loss(x: Tensor, weight: Tensor, target: Tensor | Teacher, row_weights: Tensor) -> Tensor:
    return _VocabLoss.apply(as_rows(x.to(compute_dtype(x))), weight, target, row_weights)
