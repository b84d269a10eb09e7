"""Losses that are classes: a user's own in plain PyTorch, and the regression."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from drafthead import InputError, Loss
from drafthead.data.packing import pack
from drafthead.training import draft as draft_module
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.train_step import AccumulatingStep, TrainStep
from tests.helpers import DEVICE, random_head
from tests.training.runs import CAPTURED, CORPUS

BATCH = pack(CORPUS, [1, 2, 3], (64, 64)).to(DEVICE)
FROZEN = OptimizerSettings("adamw", 1e-30, 0, 0, clip=1e9)


def ce_and_kl(chunk):
    log_q, p = chunk.logits.log_softmax(-1), chunk.teacher_logits.softmax(-1)
    ce = F.nll_loss(log_q, chunk.labels, reduction="none")
    return ce, F.kl_div(log_q, p, reduction="none").sum(-1)


class PlainKL(Loss):
    def __call__(self, drafts):
        return [draft.mean(draft.map_chunks(ce_and_kl)[1]) for draft in drafts]


class PlainCE(Loss):
    needs_labels = True

    def __call__(self, drafts):
        return [draft.mean(draft.map_chunks(ce_and_kl)[0]) for draft in drafts]


class Mixed(Loss):
    """Weights from the deepest draft, other vectors, and an auxiliary term that fades in."""

    def __init__(self, fused):
        self.fused = fused

    def unroll(self, head, embed, roots, tokens):
        for vectors in head.unroll_for_training(embed, roots, tokens):
            yield vectors, vectors[0].square().mean(-1)

    def __call__(self, drafts):
        drafts = [replace(draft, vectors=2 * draft.vectors) for draft in drafts]
        weights = drafts[-1].map_chunks(lambda chunk: chunk.logits.softmax(-1).amax(-1))
        for draft in drafts:
            if self.fused:
                loss = draft.cross_entropy(weights) + draft.kl(weights)
            else:
                rows = draft.map_chunks(lambda c, w: w * sum(ce_and_kl(c)), weights.detach())
                loss = draft.mean(rows)
            yield loss + self.progress * draft.mean(draft.extras)


class Unreduced(Loss):
    def __call__(self, drafts):
        return [draft.vectors.sum(-1) for draft in drafts]


class Summed(Loss):
    def __call__(self, drafts):
        return sum(draft.kl() for draft in drafts)


class Numbers(Loss):
    def __call__(self, drafts):
        return [draft.kl().item() for draft in drafts]


class NoReturn(Loss):
    def __call__(self, drafts):
        next(drafts).kl()


class WithWeights(torch.nn.Module, PlainKL):
    pass


def own(name, anchors=None, **options):
    return LossSettings(None, 3, 0.85, anchors, f"{__name__}.{name}", options)


def objective(base, settings):
    torch.manual_seed(1)
    return Objective(base.model, random_head(base, draft_vocab_size=30), settings)


@pytest.mark.parametrize(
    "pair",
    [
        (own("PlainKL"), LossSettings("kl", 3, 0.85)),
        (own("PlainCE"), LossSettings("ce", 3, 0.85)),
        (own("Mixed", fused=False), own("Mixed", fused=True)),
    ],
)
def test_a_formula_in_chunks_gives_the_fused_loss_and_gradients(tiny, pair, monkeypatch):
    monkeypatch.setattr(draft_module, "CHUNK_LOGITS", 30 * 25)
    results = []
    for each in (objective(tiny, settings) for settings in pair):
        loss, by_depth = each(BATCH)
        results.append((by_depth, torch.autograd.grad(loss, [*each.parameters()])))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("captured", CAPTURED)
def test_micro_batches_add_up_and_the_loss_follows_the_progress(tiny, captured):
    whole = TrainStep(objective(tiny, own("Mixed", fused=False)), FROZEN, captured)
    parts = AccumulatingStep(objective(tiny, own("Mixed", fused=False)), FROZEN, captured)
    losses = []
    for progress in (0, 0.5, 1):
        whole(BATCH, progress)
        parts([pack(CORPUS, [i], (64, 64)) for i in (1, 2, 3)], progress)
        losses.append(whole.losses[0].item())
        # A weight past an answer's end is read from whatever is packed next, so compare the rise.
        losses.append(parts.losses[0].item())
    assert losses[2] > losses[0]
    assert losses[4] - losses[0] == pytest.approx(2 * (losses[2] - losses[0]), rel=1e-2)
    assert losses[4] - losses[0] == pytest.approx(losses[5] - losses[1], rel=1e-2)


def regression(base, weight, kind="redrafter_attn"):
    torch.manual_seed(1)
    target = "drafthead.training.losses.KLWithRegression"
    settings = LossSettings(None, 3, 0.85, None, target, {"weight": weight})
    return Objective(base.model, random_head(base, kind), settings)


def test_the_regression_adds_the_share_of_the_variance_that_the_vectors_miss(tiny):
    batch = pack(CORPUS, [1, 2, 3]).to(DEVICE)
    states = tiny.model.forward(batch.tokens, batch.positions)[0][0, batch.starts[0] + 1]
    kl, both = regression(tiny, 0), regression(tiny, 2)
    for each in kl, both:  # their vectors are then the mean state, which misses all of it
        each.head.to_hidden.weight.data.zero_()
        each.head.to_hidden.bias.data.copy_(states.mean(0))
    for rows in batch, pack(CORPUS, [1, 2, 3], (128, 128)).to(DEVICE):  # padding does not count
        assert (both(rows)[1] - kl(rows)[1])[0].item() == pytest.approx(2, abs=1e-3)
    assert kl(batch)[0] == Objective(tiny.model, kl.head, LossSettings("kl", 3, 0.85))(batch)[0]
    assert both(pack(CORPUS, [0]).to(DEVICE))[0].isfinite()  # one row has no variance


def test_the_regression_refuses_vectors_of_another_width_and_a_negative_weight(tiny):
    with pytest.raises(InputError, match="as wide as the base model's states"):
        regression(tiny, 2, "redrafter")
    with pytest.raises(InputError, match=r"loss\.weight must be a number of 0 or more"):
        regression(tiny, -1)


def test_a_draft_has_the_token_its_label_and_the_state_that_predicts_it(tiny, monkeypatch):
    seen = []

    def look(self, drafts):
        seen.extend(drafts)
        return [draft.kl() for draft in seen]

    monkeypatch.setattr(PlainKL, "__call__", look)
    objective(tiny, own("PlainKL"))(batch := pack(CORPUS, [1]).to(DEVICE))
    hidden, _ = tiny.model.forward(batch.tokens, batch.positions)
    (prompt, answer), known = CORPUS.example(1), seen[0].head.token_ids.tolist()
    for d, draft in enumerate(seen):
        assert draft.tokens[draft.mask].tolist() == answer[d:-1]
        labels = [known.index(token) if token in known else -100 for token in answer[d + 1 :]]
        assert draft.labels[draft.mask].tolist() == labels
        torch.testing.assert_close(draft.teacher[draft.mask], hidden[0, len(prompt) + d : -1])


def test_anchors_are_a_random_choice_of_the_real_starts_in_a_fixed_shape(tiny):
    real = BATCH.starts[BATCH.remaining > 0].tolist()
    few, many = (objective(tiny, own("PlainKL", count)) for count in (10, len(real) + 5))
    first, second = (few.sample_anchors(BATCH).starts[0].tolist() for _ in range(2))
    assert first != second
    assert first == [start for start in real if start in first]
    assert len(first) == 10
    padded = many.sample_anchors(BATCH)
    assert padded.starts.shape == (1, len(real) + 5)
    torch.testing.assert_close(many(padded), many(BATCH))


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("Unreduced", {}, "must give a scalar"),
        ("Summed", {}, "must give a scalar tensor.* for each"),
        ("Numbers", {}, "float"),
        ("NoReturn", {}, "NoneType"),
        ("WithWeights", {}, "weights in the drafter"),
        ("Mixed", {"fuse": 1}, "settings do not suit Mixed"),
        ("InputError", {}, "is not a loss"),
        ("PlainKL", {"anchors": 0}, "loss.anchors"),
    ],
)
def test_a_mistake_in_a_loss_is_named(tiny, name, options, cause):
    with pytest.raises(InputError, match=cause):
        objective(tiny, own(name, **options))(BATCH)
