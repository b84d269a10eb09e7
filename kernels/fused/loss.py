"""The vocabulary projection fused with its loss, one chunk of rows at a time.

A kernel overwrites a chunk's logits with their gradient, which is multiplied at once into the
gradients of x and the weight. So the full [R, V] logits never exist, and no GEMM is recomputed.
With q the drafter's distribution, p the target's and s = sign(q - p), the logits' gradient is
    cross-entropy and KL:  q - p        total variation (TV):  q (s - sum(q s)) / 2
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import as_rows, compute_dtype, next_pow2
from drafthead.kernels.fused.runtime.launch import launch_plain
from drafthead.kernels.structs import Teacher
from drafthead.kernels.twins.loss import MIX_DECAY

CHUNK_LOGITS = 1 << 27


@triton.jit
def _log_sum_exp(logits: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    row_max, row_sum = -1e30, 0.0
    for start in range(0, VOCAB, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        x = tl.load(logits + cols, cols < VOCAB, -float("inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(x))
        row_sum = row_sum * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max))
        row_max = new_max
    return row_max + tl.log(row_sum)


@triton.jit
def _loss_and_grad_kernel(
    logits: tl.tensor, teacher: tl.tensor, targets: tl.tensor, row_weights: tl.tensor,
    losses: tl.tensor, MIX_DECAY: tl.constexpr, VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    weight = tl.load(row_weights + row)
    lse = _log_sum_exp(logits, VOCAB, BLOCK)
    if teacher is not None:
        teacher += row * VOCAB
        teacher_lse = _log_sum_exp(teacher, VOCAB, BLOCK)
    else:
        target = tl.load(targets + row)
    if MIX_DECAY is not None:
        abs_diff, signed_q = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCAB, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            q = tl.exp(tl.load(logits + cols, cols < VOCAB, -float("inf")).to(tl.float32) - lse)
            p = tl.load(teacher + cols, cols < VOCAB, -float("inf")).to(tl.float32)
            p = tl.exp(p - teacher_lse)
            abs_diff += tl.abs(q - p)
            signed_q += tl.where(q > p, q, -q)
        tv, mean_sign = tl.sum(abs_diff) / 2, tl.sum(signed_q)
        mix = tl.exp(-MIX_DECAY * (1 - tv))
    loss = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < VOCAB
        log_q = tl.load(logits + cols, mask, 0.0).to(tl.float32) - lse
        if teacher is not None:
            log_p = tl.load(teacher + cols, mask, 0.0).to(tl.float32) - teacher_lse
            p = tl.where(mask, tl.exp(log_p), 0.0)
            loss += p * (log_p - log_q)
        else:
            p = tl.where(cols == target, 1.0, 0.0)
            loss -= p * log_q
        q = tl.exp(log_q)
        grad = q - p
        if MIX_DECAY is not None:
            sign = tl.where(q > p, 1.0, -1.0)
            grad = mix * grad + (1 - mix) * q * (sign - mean_sign) / 2
        tl.debug_barrier()  # every thread must have read the logits that are overwritten next
        tl.store(logits + cols, grad * weight, mask)
    total = tl.sum(loss)
    if MIX_DECAY is not None:
        total = mix * total + (1 - mix) * tv
    tl.store(losses + row, total * weight)


class _VocabLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, target: Tensor | Teacher, row_weights: Tensor
    ) -> Tensor:
        vocab, w = len(weight), weight.to(x.dtype)
        # Factor out the largest row weight, or a mean over many rows would underflow in fp16.
        scale = row_weights.abs().max().float().clamp(min=1e-30)
        row_weights = row_weights.float() / scale
        losses, dx = torch.empty_like(row_weights), x.new_empty(x.shape)
        dw = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        decay = MIX_DECAY if isinstance(target, Teacher) and target.adaptive else None
        block, chunk = min(next_pow2(vocab), 4096), max(CHUNK_LOGITS // vocab // 128 * 128, 128)
        for start in range(0, len(x), chunk):
            rows = slice(start, start + chunk)
            logits = x[rows] @ w.T
            teacher, tokens = None, None
            if isinstance(target, Teacher):
                teacher = target.project(target.hidden[rows]).contiguous()
            else:
                tokens = target[rows].contiguous()
            launch_plain(
                _loss_and_grad_kernel, (len(logits),),
                logits, teacher, tokens, row_weights[rows], losses[rows], decay, vocab, block,
                num_warps=8,
            )  # fmt: skip
            torch.mm(logits, w, out=dx[rows])  # `logits` holds their gradient from here on
            if dw is not None:
                dw += logits.T @ x[rows]
            del logits, teacher  # free them before the next chunk's are allocated
        ctx.save_for_backward(dx, dw, scale)
        return losses.sum() * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx, dw, scale = ctx.saved_tensors
        return dx * (grad * scale), None if dw is None else dw * (grad * scale), None, None


def vocab_loss(x: Tensor, weight: Tensor, target: Tensor | Teacher, row_weights: Tensor) -> Tensor:
    return _VocabLoss.apply(as_rows(x.to(compute_dtype(x))), weight, target, row_weights)
