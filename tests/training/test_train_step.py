import pytest
import torch

from drafthead.data.packing import pack
from drafthead.drafters.storage.loading import built_in_kinds
from drafthead.training.losses import LossSettings
from drafthead.training.objective import Objective
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.train_step import AccumulatingStep, TrainStep
from tests.helpers import needs_gpu, random_head
from tests.training.runs import CAPTURED, CLOSE, CORPUS, last_weights, logged_metrics, run

SETTINGS = OptimizerSettings("adamw", 0.0001, 0, 0, clip=1e9)


def objective(base, kind="redrafter", loss="kl"):
    torch.manual_seed(1)
    head = random_head(base, kind, draft_vocab_size=30)  # ce leaves out the other tokens
    return Objective(base.model, head, LossSettings(loss, 3, 0.85))


@pytest.mark.parametrize("captured", CAPTURED)
@pytest.mark.parametrize("loss", ["ce", "kl"])
@pytest.mark.parametrize("kind", built_in_kinds())
def test_four_micro_batches_give_the_gradient_of_one_batch(tiny, kind, loss, captured):
    whole = TrainStep(objective(tiny, kind, loss), SETTINGS, False)
    parts = AccumulatingStep(objective(tiny, kind, loss), SETTINGS, captured)
    for examples in ([0, 1, 2, 3], [6, 10, 7]):  # of 2, 9, 16 and 23 tokens; 21, 3 and 5
        whole(pack(CORPUS, examples), 1)  # the rate is 0 there, so the weights stay the same
        parts([pack(CORPUS, [i], (64, 64) if captured else None) for i in examples], 1)
        torch.testing.assert_close(parts.losses, whole.losses, atol=1e-4, rtol=0)
        summed = dict(parts.objective.named_parameters())
        for name, weight in whole.objective.named_parameters():
            if weight.grad is None:  # frozen, or trained only by its drafter's own loss
                assert summed[name].grad is None or not summed[name].grad.any(), name
            else:
                assert (summed[name].grad - weight.grad).norm() <= 2e-3 * weight.grad.norm(), name


@pytest.mark.parametrize("capture", CAPTURED)
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_accumulating_four_micro_batches_trains_as_one_large_batch(
    tiny, tmp_path, optimizer, capture
):
    same = {"optimizer": optimizer, "checks": 2, "capture": capture, "lr": 0.002}
    run(tiny, tmp_path / "long", batch_tokens=128, **same)
    run(tiny, tmp_path / "four", batch_tokens=32, accumulate=4, **same)
    torch.testing.assert_close(*(last_weights(tmp_path / n) for n in ("long", "four")), **CLOSE)
    for long, four in zip(
        logged_metrics(tmp_path / "long"), logged_metrics(tmp_path / "four"), strict=True
    ):
        assert long["tokens"] == four["tokens"]
        assert long["loss_by_depth"] == pytest.approx(four["loss_by_depth"], abs=2e-3)


@needs_gpu
@pytest.mark.parametrize("cls", [TrainStep, AccumulatingStep])
def test_a_captured_step_reads_no_value_on_the_host(tiny, cls):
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


@needs_gpu
@pytest.mark.parametrize("cls", [TrainStep, AccumulatingStep])
def test_the_graph_is_never_launched_while_it_still_runs(tiny, cls, monkeypatch):
    replay, ends, overlaps = torch.cuda.CUDAGraph.replay, [], []

    def slow_replay(graph):
        overlaps.append(not all(end.query() for end in ends))
        replay(graph)
        torch.cuda._sleep(50_000_000)
        ends.append(torch.cuda.current_stream().record_event())

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", slow_replay)
    step, row = cls(objective(tiny), SETTINGS, True), pack(CORPUS, [1], (64, 64))
    for _ in range(4):
        step([row, row] if cls is AccumulatingStep else row, 0.1)
    assert len(overlaps) >= 3
    assert not any(overlaps)
