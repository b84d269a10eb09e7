import numpy as np
import pytest
import torch

from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack, row_shape
from drafthead.drafters.storage.loading import built_in_kinds
from drafthead.training.batches import shuffled_batches, split_into_micro_batches, with_margin
from drafthead.training.losses import LossSettings, Objective
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.train_step import AccumulatingStep, TrainStep
from tests.helpers import needs_gpu, random_head
from tests.training.runs import CAPTURED, CLOSE, CORPUS, figures, last_weights, run

SETTINGS = OptimizerSettings("adamw", 0.0001, 0, 0, clip=1e9)


def objective(base, kind="redrafter", loss="kl"):
    torch.manual_seed(1)
    head = random_head(base, kind, draft_vocab_size=30)  # ce leaves out the other tokens
    return Objective(base.model, head, LossSettings(loss, 3, 0.85))


@pytest.mark.parametrize("captured", CAPTURED)
@pytest.mark.parametrize("loss", ["ce", "kl"])
@pytest.mark.parametrize("kind", built_in_kinds())
def test_four_rows_of_one_answer_give_the_gradient_of_one_row_of_four(tiny, kind, loss, captured):
    whole = TrainStep(objective(tiny, kind, loss), SETTINGS, False)
    parts = AccumulatingStep(objective(tiny, kind, loss), SETTINGS, captured)
    for examples in ([0, 1, 2, 3], [6, 10, 7]):  # of 2, 9, 16 and 23 tokens; 21, 3 and 5
        whole(pack(CORPUS, examples), 1)  # the rate is 0 there, so the weights stay the same
        parts([pack(CORPUS, [i], (64, 64) if captured else None) for i in examples], 1)
        torch.testing.assert_close(parts.losses, whole.losses, atol=1e-4, rtol=0)
        summed = dict(parts.objective.named_parameters())
        for name, weight in whole.objective.named_parameters():
            if weight.requires_grad:
                assert (summed[name].grad - weight.grad).norm() < 2e-3 * weight.grad.norm(), name


@pytest.mark.parametrize("capture", CAPTURED)
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_accumulating_four_rows_trains_as_one_four_times_as_long(
    tiny, tmp_path, optimizer, capture
):
    same = {"optimizer": optimizer, "checks": 2, "capture": capture, "lr": 0.002}
    run(tiny, tmp_path / "long", batch_tokens=128, **same)
    run(tiny, tmp_path / "four", batch_tokens=32, accumulate=4, **same)
    torch.testing.assert_close(*(last_weights(tmp_path / n) for n in ("long", "four")), **CLOSE)
    for long, four in zip(figures(tmp_path / "long"), figures(tmp_path / "four"), strict=True):
        assert long["tokens"] == four["tokens"]
        assert long["loss_by_depth"] == pytest.approx(four["loss_by_depth"], abs=2e-3)


@needs_gpu
@pytest.mark.parametrize("cls", [TrainStep, AccumulatingStep])
def test_a_captured_step_never_waits_for_the_gpu(tiny, cls):
    step = cls(objective(tiny, loss="ce"), OptimizerSettings("muon", 0.01, 0, 0, 1), True)
    rows = [pack(CORPUS, [i], (64, 64)) for i in (1, 2)]
    batch = rows if cls is AccumulatingStep else rows[0]
    step(batch, 0.1)
    first = step.losses[0].item()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(3):
            step(batch, 0.1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert step.losses[0].item() < first


@pytest.mark.parametrize(("tokens", "rows"), [(1, 4), (400, 3), (12288, 8)])
def test_dealing_a_step_loses_no_example_and_overfills_no_row(tokens, rows):
    random = np.random.default_rng(0)
    corpus = Corpus.of(([1] * p, [1] * a) for p, a in random.integers(2, 320, (2000, 2)))
    shape = with_margin(row_shape(corpus, tokens))
    batches = shuffled_batches(corpus, row_shape(corpus, tokens * rows), seed=0)
    for _ in range(10):
        examples = next(batches)
        dealt = split_into_micro_batches(corpus, examples, rows, shape)
        assert sorted(index for row in dealt for index in row) == sorted(examples)
        assert all(pack(corpus, row, shape).tokens.shape[1] == shape[0] for row in dealt)
        assert tokens < 12288 or len(dealt) <= rows  # at a GPU's size, none has an extra row


def test_examples_that_do_not_divide_get_a_further_row():
    corpus = Corpus.of([([1] * 38, [1, 1])] * 3)
    assert split_into_micro_batches(corpus, [0, 1, 2], 2, (64, 64)) == [[0], [1], [2]]
