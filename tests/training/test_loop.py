import json
import math

import pytest
import torch

from drafthead import InputError, load_head
from drafthead.data.corpus import Corpus
from drafthead.decoding.trees import make_tree
from drafthead.training import loop
from drafthead.training.objective import LossSettings
from drafthead.training.optimizers import OptimizerSettings
from tests.helpers import DEVICE, greedy_examples, random_head, random_prompts, without_stops


def train(base, head, folder, steps, checks, seconds=None):
    corpus = Corpus.of(greedy_examples(without_stops(base), random_prompts(*[4] * 10), 12))
    settings = loop.TrainSettings(steps, seconds, 64, 1, checks, False, "float32")
    loss, optimizer = LossSettings("kl", 3, 0.85), OptimizerSettings("adamw", 0.01, 0, 0, 1)
    tree = make_tree({"nodes": 12, "width": 3, "depth": 3}, DEVICE)
    return loop.train(base.model, head, corpus, tree, settings, loss, optimizer, 0, folder)


def test_the_best_head_is_kept_and_not_the_last(tiny, tmp_path, monkeypatch):
    scores, weights = iter([1.2, 1.9, 1.5]), []

    def check(model, head, *rest):
        weights.append(head.lm_head.weight.detach().cpu().clone())
        return {"tokens_per_step": next(scores)}

    monkeypatch.setattr(loop, "_check", check)
    best = train(tiny, random_head(tiny), tmp_path, steps=6, checks=3)
    assert (best["step"], best["tokens_per_step"]) == (4, 1.9)
    assert torch.equal(load_head(tmp_path / "head").lm_head.weight, weights[1])


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_saved_head(
    tiny, tmp_path, monkeypatch
):
    head, save = random_head(tiny), loop.save_head

    def save_then_break(*args):
        save(*args)
        head.lm_head.weight.data.fill_(math.nan)

    monkeypatch.setattr(loop, "save_head", save_then_break)
    with pytest.raises(InputError, match="nan at step 4"):
        train(tiny, head, tmp_path, steps=4, checks=2)
    assert load_head(tmp_path / "head").lm_head.weight.isfinite().all()


def test_a_time_limit_ends_the_run_with_a_calibrated_head(tiny, tmp_path):
    best = train(tiny, random_head(tiny), tmp_path, steps=10**9, checks=1, seconds=0.2)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["step"] == best["step"] > 1
    assert len(load_head(tmp_path / "head").calibration) == 3
