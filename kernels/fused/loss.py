"""The vocabulary projection and its loss, a slab of rows at a time.

One kernel reads a slab's logits and overwrites them with their gradient, which at once becomes the
gradients of x and the weight. So nothing the size of rows times vocabulary is held, and no product
is computed twice. With q the head's distribution, p the target's, and s = sign(q - p):
    cross-entropy and KL:  q - p        total variation:  q (s - sum(q s)) / 2
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import as_rows, compute_dtype, next_pow2
from drafthead.kernels.structs import Teacher
from drafthead.kernels.twins.loss import MIX_DECAY

CHUNK_LOGITS = 1 << 27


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
    losses: tl.tensor, MIX_DECAY: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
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
    if MIX_DECAY is not None:
        gaps, signed = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCAB, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            q = tl.exp(
                tl.load(logits + cols, cols < VOCAB, -float("inf")).to(tl.float32) - normalizer
            )
            p = tl.load(teacher + cols, cols < VOCAB, -float("inf")).to(tl.float32)
            p = tl.exp(p - teacher_normalizer)
            gaps += tl.abs(q - p)
            signed += tl.where(q > p, q, -q)
        variation, mean_sign = tl.sum(gaps) / 2, tl.sum(signed)
        mix = tl.exp(-MIX_DECAY * (1 - variation))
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
        q = tl.exp(log_q)
        gradient = q - p
        if MIX_DECAY is not None:
            sign = tl.where(q > p, 1.0, -1.0)
            gradient = mix * gradient + (1 - mix) * q * (sign - mean_sign) / 2
        tl.debug_barrier()  # every thread has read the logits that are now overwritten
        tl.store(logits + cols, gradient * weight, inside)
    total = tl.sum(loss)
    if MIX_DECAY is not None:
        total = mix * total + (1 - mix) * variation
    tl.store(losses + row, total * weight)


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
        dw = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        decay = MIX_DECAY if isinstance(target, Teacher) and target.adaptive else None
        block, slab = min(next_pow2(vocab), 4096), max(CHUNK_LOGITS // vocab // 128 * 128, 128)
        for start in range(0, len(x), slab):
            rows = slice(start, start + slab)
            logits = x[rows] @ narrow.T
            teacher, tokens = None, None
            if isinstance(target, Teacher):
                teacher = target.project(target.hidden[rows]).contiguous()
            else:
                tokens = target[rows].contiguous()
            _loss_and_gradient[(len(logits),)](
                logits,
                teacher,
                tokens,
                row_weights[rows],
                losses[rows],
                decay,
                vocab,
                block,
                num_warps=8,
            )
            torch.mm(logits, narrow, out=dx[rows])
            if dw is not None:
                dw += logits.T @ x[rows]
            del logits, teacher  # before the next slab's are made
        ctx.save_for_backward(dx, dw, scale)
        return losses.sum() * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx, dw, scale = ctx.saved_tensors
        return dx * (grad * scale), None if dw is None else dw * (grad * scale), None, None


def vocab_loss(x: Tensor, weight: Tensor, target: Tensor | Teacher, row_weights: Tensor) -> Tensor:
    return _VocabLoss.apply(as_rows(x.to(compute_dtype(x))), weight, target, row_weights)
