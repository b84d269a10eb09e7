import pytest
import torch
from torch.profiler import ProfilerActivity

from drafthead import InputError
from drafthead.commands.common.config import settings_of
from drafthead.data.corpus import Corpus
from drafthead.data.packing import pack
from drafthead.training.losses import LossSettings
from drafthead.training.muon import Muon
from drafthead.training.objective import Objective
from drafthead.training.optimizers import OptimizerSettings, make_optimizers
from drafthead.training.resuming import check_same
from drafthead.training.train_step import TrainStep
from tests.helpers import built_in_kinds, composed, needs_gpu, random_head, random_prompts
from tests.training.runs import CLOSE, CORPUS, SAME, killed_after, last_weights, run


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_moves_a_matrix_as_pytorchs_does(shape):
    ours, theirs = (torch.nn.Parameter(torch.full(shape, 0.01)) for _ in range(2))
    optimizers = [
        Muon([ours], torch.tensor(0.01), weight_decay=0.5),
        torch.optim.Muon([theirs], 0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw"),
    ]
    for _ in range(3):
        ours.grad = torch.randn(shape)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.03 * (theirs - 0.01).norm()  # PyTorch iterates in bf16


@pytest.mark.parametrize("kind", built_in_kinds())
def test_no_gemm_of_a_training_step_adds_to_a_matrix(tiny, kind):
    """cuBLAS's kernel for one faults on a shared GPU. A bias of several values has another."""
    loss = settings_of(LossSettings, composed("train", f"drafter={kind}"), "loss")
    objective = Objective(tiny.model, random_head(tiny, kind), loss)
    step = TrainStep(objective, OptimizerSettings("muon", 0.01, 0, 0, 1), captured=False)
    with torch.profiler.profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profile:
        step(pack(CORPUS, [4, 5]), 0.5)
    calls = [(event.name.rstrip("_"), event.input_shapes) for event in profile.events()]
    addends = [shapes[0] for name, shapes in calls if name in ("aten::addmm", "aten::baddbmm")]
    assert any(name == "aten::mm" for name, _ in calls)
    assert [shape for shape in addends if len(shape) > 1 or shape == [1]] == []


def test_muon_leaves_the_output_and_the_vectors_to_adamw(tiny):
    head, settings = random_head(tiny, "eagle3").cpu(), OptimizerSettings("muon", 1, 0, 0, 1)
    adamw, muon = make_optimizers(head, 3, settings, [torch.tensor(1.0)] * 2)
    (matrices, vectors), (inner,) = (
        [set(g["params"]) for g in o.param_groups] for o in (adamw, muon)
    )
    assert matrices == {head.lm_head.weight}
    assert vectors == {p for p in head.parameters() if p.ndim == 1}
    assert inner == set(head.parameters()) - matrices - vectors


def test_the_rate_warms_up_and_falls_to_zero():
    settings = OptimizerSettings("muon", 1.0, 0, 0.1, 1, adamw_lr=0.5)
    assert [settings.learning_rates(p)[0] for p in (0.05, 0.1, 0.5, 1)] == pytest.approx(
        [0.475, 0.9, 0.5, 0]
    )
    assert settings.learning_rates(0.5)[1] == 0.25


@needs_gpu
def test_a_captured_step_trains_like_an_eager_one_as_rows_and_rates_change(tiny):
    corpus, trained = (
        Corpus.of(zip(random_prompts(3, 6, 4), random_prompts(9, 5, 7), strict=True)),
        [],
    )
    for captured in (False, True):
        torch.manual_seed(1)
        objective = Objective(tiny.model, random_head(tiny), LossSettings("kl", 3, 0.85))
        step = TrainStep(objective, OptimizerSettings("muon", 0.01, 0.1, 0, 1), captured)
        for index in range(3):
            step(pack(corpus, [index], (32, 16)), index / 3)
        trained.append(objective.state_dict())
    torch.testing.assert_close(*trained, atol=2e-4, rtol=0)


class Counting(torch.optim.Adam):
    """Its state has a plain number in each group, besides Adam's tensors."""

    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            group["lr"] /= group["count"]
        super().step()


def from_target(target, **options):
    return OptimizerSettings(None, 0.01, 0.1, 0.3, 1, _target_=target, options=options)


def test_adamw_as_a_target_trains_as_the_built_in_one(tiny, tmp_path):
    run(tiny, tmp_path / "kind", max_steps=3)
    adamw = from_target("torch.optim.AdamW", betas=[0.9, 0.95])
    run(tiny, tmp_path / "target", max_steps=3, optimizer=adamw)
    torch.testing.assert_close(*(last_weights(tmp_path / n) for n in ("kind", "target")), **CLOSE)


def test_a_run_with_another_optimizer_and_anchors_resumes_exactly(tiny, tmp_path):
    same = {"loss": LossSettings("kl", 3, 0.85, anchors=9), "max_steps": 4}
    counting = from_target(f"{__name__}.Counting")
    run(tiny, tmp_path / "whole", optimizer=counting, **same)
    with killed_after(2):
        run(tiny, folder := tmp_path / "resumed", optimizer=counting, **same)
    with pytest.raises(InputError, match=r"optimizer\.options"):
        run(tiny, folder, resume=True, optimizer=from_target(counting._target_, eps=1), **same)
    run(tiny, folder, resume=True, optimizer=counting, **same)
    torch.testing.assert_close(last_weights(tmp_path / "whole"), last_weights(folder), **SAME)


@pytest.mark.parametrize(
    ("target", "cause"), [("torch.nn.Linear", "not a PyTorch optimizer"), ("torch.optim.SGD", "mu")]
)
def test_a_wrong_optimizer_or_option_is_named(target, cause):
    with pytest.raises(InputError, match=cause):
        from_target(target, mu=0.9)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [("Muon", {}, "2D"), ("LBFGS", {}, "groups"), ("SGD", {"momentum": -1}, "momentum")],
)
def test_an_optimizer_that_refuses_a_heads_weights_or_an_option_fails_at_once(name, options, cause):
    with pytest.raises(InputError, match=f"{name} cannot train a head: .*{cause}"):
        from_target(f"torch.optim.{name}", **options)


@pytest.mark.parametrize("key", ["loss.anchors", "loss._target_", "optimizer._target_"])
def test_a_checkpoint_that_lacks_a_later_setting_ran_without_it(key, tmp_path):
    stored = {"optimizer.kind": "adamw"}
    check_same(stored, stored | {key: None}, tmp_path)
    kind = {"optimizer.kind": None} if key == "optimizer._target_" else stored
    with pytest.raises(InputError, match=f"started with {key}=null, not 5"):
        check_same(stored, kind | {key: 5}, tmp_path)
