"""The vocabulary projection fused with its loss, one chunk of rows at a time.

A kernel overwrites a chunk's logits with their gradient, which is multiplied at once into the
gradients of x and the weight. So the full [R, V] logits never exist, and no GEMM is recomputed.
With q the drafter's distribution, p the target's and s = sign(q - p), the logits' gradient is
    cross-entropy and KL:  q - p        total variation (TV):  q (s - sum(q s)) / 2
The L1 distance is 2 TV.
"""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from drafthead.kernels.fused.common import as_rows, compute_dtype, next_pow2
from drafthead.kernels.fused.runtime.launch import launch_plain
from drafthead.kernels.structs import Teacher
from drafthead.kernels.twins.loss import CE_SHARE, MIX_DECAY, Read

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
    losses: tl.tensor, stats: tl.tensor, MIX_DECAY: tl.constexpr, CE_SHARE: tl.constexpr,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * VOCAB
    weight = tl.load(row_weights + row)
    lse = _log_sum_exp(logits, VOCAB, BLOCK)
    if teacher is not None:
        teacher += row * VOCAB
        teacher_lse = _log_sum_exp(teacher, VOCAB, BLOCK)
    if targets is not None:
        target = tl.load(targets + row)
    HAS_TV: tl.constexpr = MIX_DECAY is not None or CE_SHARE is not None
    if HAS_TV:
        abs_diff, signed_q = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
        for start in range(0, VOCAB, BLOCK):
            cols = start + tl.arange(0, BLOCK)
            q = tl.exp(tl.load(logits + cols, cols < VOCAB, -float("inf")).to(tl.float32) - lse)
            p = tl.load(teacher + cols, cols < VOCAB, -float("inf")).to(tl.float32)
            p = tl.exp(p - teacher_lse)
            abs_diff += tl.abs(q - p)
            signed_q += tl.where(q > p, q, -q)
        tv, mean_sign = tl.sum(abs_diff) / 2, tl.sum(signed_q)
    if MIX_DECAY is not None:
        mix = tl.exp(-MIX_DECAY * (1 - tv))
    loss = tl.zeros([BLOCK], tl.float32)
    for start in range(0, VOCAB, BLOCK):
        cols = start + tl.arange(0, BLOCK)
        mask = cols < VOCAB
        log_q = tl.load(logits + cols, mask, 0.0).to(tl.float32) - lse
        q = tl.exp(log_q)
        if teacher is not None:
            log_p = tl.load(teacher + cols, mask, 0.0).to(tl.float32) - teacher_lse
            p = tl.where(mask, tl.exp(log_p), 0.0)
        if targets is None:
            loss += p * (log_p - log_q)
            grad = q - p
        else:
            one_hot = tl.where(cols == target, 1.0, 0.0)
            loss -= one_hot * log_q
            grad = q - one_hot
        if HAS_TV:
            l1_grad = q * (tl.where(q > p, 1.0, -1.0) - mean_sign)
        if MIX_DECAY is not None:
            grad = mix * grad + (1 - mix) * l1_grad / 2
        if CE_SHARE is not None:
            grad = (target >= 0).to(tl.float32) * CE_SHARE * grad + l1_grad * (1 - CE_SHARE)
        tl.debug_barrier()  # every thread must have read the logits that are overwritten next
        tl.store(logits + cols, grad * weight, mask)
    total = tl.sum(loss)
    if MIX_DECAY is not None:
        total = mix * total + (1 - mix) * tv
    if CE_SHARE is not None:
        tl.store(stats + 3 * row, total)
        tl.store(stats + 3 * row + 1, tv * 2)
        tl.store(stats + 3 * row + 2, teacher_lse)
        total = total * CE_SHARE + tv * 2 * (1 - CE_SHARE)
    tl.store(losses + row, total * weight)


class _VocabLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, teacher: Teacher | None, labels: Tensor | None,
        row_weights: Tensor, frozen: Tensor | None, stats: Tensor | None,
        visit: Callable[[Tensor, Any], None] | None,
    ) -> Tensor:  # fmt: skip
        vocab, w = len(weight), weight.to(x.dtype)
        if frozen is not None:
            w = torch.cat([frozen.to(x.dtype), w], dim=1)
        # Factor out the largest row weight, or a mean over many rows would underflow in fp16.
        scale = row_weights.abs().max().float().clamp(min=1e-30)
        row_weights = row_weights.float() / scale
        losses, dx = torch.empty_like(row_weights), x.new_empty(x.shape)
        dw = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        decay = MIX_DECAY if teacher is not None and teacher.adaptive else None
        share = None if stats is None else CE_SHARE
        block, chunk = min(next_pow2(vocab), 4096), max(CHUNK_LOGITS // vocab // 128 * 128, 128)
        for start in range(0, len(x), chunk):
            rows = slice(start, start + chunk)
            logits = x[rows] @ w.T
            theirs = None if teacher is None else teacher.project(teacher.hidden[rows]).contiguous()
            tokens = None if labels is None else labels[rows].contiguous()
            if visit is not None:
                visit(logits, theirs)
            launch_plain(
                _loss_and_grad_kernel, (len(logits),),
                logits, theirs, tokens, row_weights[rows], losses[rows],
                None if stats is None else stats[rows], decay, share, vocab, block, num_warps=8,
            )  # fmt: skip
            torch.mm(logits, w, out=dx[rows])  # `logits` holds their gradient from here on
            if dw is not None:
                dw += logits.T @ x[rows, -dw.shape[1] :]
            del logits, theirs  # free them before the next chunk's are allocated
        ctx.save_for_backward(dx, dw, scale)
        return losses.sum() * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dx, dw, scale = ctx.saved_tensors
        return dx * (grad * scale), None if dw is None else dw * (grad * scale), *[None] * 6


def vocab_loss(x: Tensor, weight: Tensor, target: Tensor | Teacher, row_weights: Tensor) -> Tensor:
    targets = (target, None) if isinstance(target, Teacher) else (None, target)
    x = as_rows(x.to(compute_dtype(x)))
    return _VocabLoss.apply(x, weight, *targets, row_weights, None, None, None)


def distillation_loss(
    x: Tensor,
    weight: Tensor,
    teacher: Teacher,
    row_weights: Tensor,
    labels: Tensor | None,
    read: Read | None = None,
    frozen: Tensor | None = None,
) -> tuple[Tensor, ...]:
    x, seen = as_rows(x.to(compute_dtype(x))), []
    stats = None if labels is None else x.new_empty(len(x), 3, dtype=torch.float32)
    visit = None if read is None else lambda *logits: seen.append(read(*logits))
    loss = _VocabLoss.apply(x, weight, teacher, labels, row_weights, frozen, stats, visit)
    facts = () if stats is None else stats.unbind(1)
    return loss, *facts, *map(torch.cat, zip(*seen, strict=True))
