import math

import pytest
import torch
import torch.nn.functional as F

from drafthead.kernels import ops
from drafthead.kernels.structs import Teacher
from tests.helpers import DEVICE, needs_gpu
from tests.kernels.compare import (
    assert_near,
    assert_same_gradients,
    every_dtype,
    fused,
    randint,
    randn,
    twin,
)


def problem(rows, width, vocab, kind, dtype, layout="dense"):
    x = randn(rows, width, dtype=dtype, layout=layout)
    weight = randn(vocab, width, dtype=dtype, layout=layout, scale=width**-0.5)
    output = randn(vocab, 8, dtype=dtype)
    hidden = randn(rows, 8, dtype=dtype)
    teacher = Teacher(hidden, lambda h: 5 * torch.tanh(h @ output.T / 5), kind == "adaptive")
    row_weights = torch.rand(rows, device=DEVICE) * (torch.arange(rows, device=DEVICE) % 3 != 1)
    return (x, weight), (randint(vocab, rows) if kind == "ce" else teacher, row_weights)


@every_dtype
@pytest.mark.parametrize("kind", ["ce", "kl", "adaptive"])
@pytest.mark.parametrize(
    ("rows", "width", "vocab", "layout"), [(3, 5, 7, "gapped"), (9, 40, 5001, "sliced")]
)
def test_the_loss_and_its_gradients_agree_with_the_twin(dtype, kind, rows, width, vocab, layout):
    assert_same_gradients(ops.vocab_loss, *problem(rows, width, vocab, kind, dtype, layout), dtype)


@pytest.mark.parametrize("kind", ["ce", "kl"])
@pytest.mark.parametrize("side", ["fused", "twins"])
def test_several_chunks_give_the_result_of_one(side, kind, monkeypatch):
    monkeypatch.setattr(f"drafthead.kernels.{side}.loss.CHUNK_LOGITS", 400)
    assert_same_gradients(ops.vocab_loss, *problem(150, 8, 7, kind, torch.float32), torch.float32)


@every_dtype
@pytest.mark.parametrize("with_labels", [True, False])
@pytest.mark.parametrize(("rows", "vocab", "frozen_width"), [(131, 7, 0), (5, 5001, 16)])
def test_distillation_agrees_with_the_twin(
    dtype, with_labels, rows, vocab, frozen_width, monkeypatch
):
    for side in ("fused", "twins"):
        monkeypatch.setattr(f"drafthead.kernels.{side}.loss.CHUNK_LOGITS", 400)
    (x, weight), (teacher, row_weights) = problem(rows, 24, vocab, "kl", dtype)
    # Logits that every dtype holds exactly, since rounding could flip a sign in L1's gradient
    x, weight = (2 * x).round().clamp(-2, 2) / 2, (8 * weight).round().clamp(-4, 4) / 8
    frozen = weight[:, :frozen_width] if frozen_width else None
    labels = randint(vocab, rows).where(torch.arange(rows, device=DEVICE) % 4 > 0, -100)
    facts = []

    def loss(x, weight, frozen):
        def read(logits, teacher_logits):
            return logits.amax(-1), teacher_logits.amin(-1)

        rest = teacher, row_weights, labels if with_labels else None, read, frozen
        total, *own = ops.distillation_loss(x, weight, *rest)
        facts.append(own)
        return total

    assert_same_gradients(loss, (x, weight[:, frozen_width:]), (frozen,), dtype)
    assert len(facts[0]) == (5 if with_labels else 2)
    for got, want in zip(*facts, strict=True):
        assert not got.requires_grad
        assert_near(got, want, dtype)


def test_the_twin_is_pytorchs_cross_entropy_and_kl_divergence():
    (x, weight), (tokens, _) = problem(6, 8, 11, "ce", torch.float32)
    ones, teacher = torch.ones(6, device=DEVICE), Teacher(randn(6, 11), lambda h: h)
    logits = x @ weight.T
    cross_entropy = F.cross_entropy(logits, tokens, reduction="sum")
    kl = F.kl_div(logits.log_softmax(-1), teacher.hidden.softmax(-1), reduction="sum")
    torch.testing.assert_close(twin(ops.vocab_loss, x, weight, tokens, ones), cross_entropy)
    torch.testing.assert_close(twin(ops.vocab_loss, x, weight, teacher, ones), kl)


def test_all_zero_row_weights_give_zero_and_no_nan():
    (x, weight), (tokens, row_weights) = problem(3, 5, 7, "ce", torch.float32)
    loss = fused(ops.vocab_loss, x.requires_grad_(), weight, tokens, 0 * row_weights)
    loss.backward()
    assert loss == 0
    assert not x.grad.any()


@needs_gpu
def test_memory_does_not_grow_with_rows_times_vocabulary():
    rows, vocab = 8192, 152_000
    (x, weight), rest = problem(rows, 64, vocab, "ce", torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fused(ops.vocab_loss, x.requires_grad_(), weight.requires_grad_(), *rest).backward()
    assert torch.cuda.max_memory_allocated() - before < rows * vocab * 2 / 3


def test_the_adaptive_loss_of_a_case_worked_by_hand():
    q, p = torch.tensor([[0.5, 0.5]], device=DEVICE), torch.tensor([[0.9, 0.1]], device=DEVICE)
    args = (q.log(), torch.eye(2, device=DEVICE), Teacher(p.log(), lambda h: h, True), q[0, :1] * 2)
    kl, mix = 0.9 * math.log(1.8) + 0.1 * math.log(0.2), math.exp(-3 * 0.6)
    assert twin(ops.vocab_loss, *args).item() == pytest.approx(mix * kl + (1 - mix) * 0.4, rel=1e-5)
