import json
import math

import pytest
import torch

from drafthead import InputError, load_head
from drafthead.data.packing import pack
from drafthead.drafters.storage import built_in_kinds
from drafthead.models.pretrained import load_pretrained
from drafthead.training import loop
from tests.helpers import DEVICE, editing_tensors, random_head, save_tiny_model
from tests.training.runs import CORPUS, before_step, last_weights, run


def test_the_best_head_is_kept_and_not_the_last(tiny, tmp_path, monkeypatch):
    scores, weights = iter([1.2, 1.9, 1.5]), []

    def check(model, head, *rest):
        weights.append(head.lm_head.weight.detach().cpu().clone())
        return {"tokens_per_step": next(scores)}

    monkeypatch.setattr(loop, "_check", check)
    best = run(tiny, tmp_path, checks=3)
    assert (best["step"], best["tokens_per_step"]) == (4, 1.9)
    assert torch.equal(load_head(tmp_path / "head").lm_head.weight, weights[1])


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_saved_head(tiny, tmp_path):
    head = random_head(tiny)
    poisoned = before_step(3, lambda: head.lm_head.weight.data.fill_(math.nan))
    with poisoned, pytest.raises(InputError, match="nan at step 4"):
        run(tiny, tmp_path, head, max_steps=4, checks=2, checkpoint_seconds=None)
    assert load_head(tmp_path / "head").lm_head.weight.isfinite().all()


def test_a_time_limit_ends_the_run_with_a_calibrated_head(tiny, tmp_path):
    best = run(tiny, tmp_path, max_steps=10**9, max_seconds=0.2)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == best["step"] > 1
    assert len(load_head(tmp_path / "head").calibration) == 3


@pytest.fixture(scope="module")
def loud_folder(tmp_path_factory):
    """A model whose residual stream peaks at 60,000; fp16 ends at 65,504."""
    folder = save_tiny_model(tmp_path_factory.mktemp("loud"))
    model = load_pretrained(folder, "float32", DEVICE).model
    row = pack(CORPUS, range(len(CORPUS))).to(DEVICE)
    with torch.no_grad():
        peak = model.forward(row.tokens, row.positions, layers=[0, 1, 2])[1].abs().max().item()
    with editing_tensors(folder) as tensors:
        for name in tensors:  # the last layer's output is not among the features, so it is spared
            if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight")):
                tensors[name] = tensors[name] * (1 if ".2." in name else 60_000 / peak)
    return folder


@pytest.mark.parametrize("kind", built_in_kinds())
def test_fp16_activations_near_60_000_give_a_finite_loss_and_a_head(loud_folder, tmp_path, kind):
    base = load_pretrained(loud_folder, "float16", DEVICE)
    best = run(base, tmp_path, kind, max_steps=2)
    assert math.isfinite(best["loss"])
    assert best["tokens_per_step"] >= 1
    assert load_head(tmp_path / "head").calibration


def test_a_rate_too_small_for_bf16_still_moves_the_weights(tiny_folder, tmp_path):
    base = load_pretrained(tiny_folder, "bfloat16", DEVICE)
    head = random_head(base)
    before = head.blocks[0].weight.detach().cpu().clone()
    run(base, tmp_path, head, lr=1e-5, max_steps=2)
    moved = last_weights(tmp_path)["blocks.0.weight"] - before
    assert (moved != 0).float().mean() > 0.99
    assert moved.abs().max() < 1e-4  # less than bf16 resolves in most of these weights
