import json
import math
import shutil

import pytest
import torch

from drafthead import Decoder, InputError, load_head
from drafthead.data.packing import pack
from drafthead.drafters.storage.loading import built_in_kinds
from drafthead.models.loading.pretrained import load_pretrained
from drafthead.training import trainer
from tests.helpers import DEVICE, editing_tensors, random_head, reference_model, save_tiny_model
from tests.training.runs import CORPUS, before_step, last_weights, run


def test_the_best_head_is_kept_and_not_the_last(tiny, tmp_path, monkeypatch):
    scores, weights = iter([1.2, 1.9, 1.5]), []

    def check(model, head, *rest):
        weights.append(head.lm_head.weight.detach().cpu().clone())
        return {"tokens_per_step": next(scores)}

    monkeypatch.setattr(trainer, "validate", check)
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


def test_an_overflow_in_fp16_is_named_in_training_and_in_decoding(loud_folder, tmp_path):
    folder = shutil.copytree(loud_folder, tmp_path / "louder")
    with editing_tensors(folder) as tensors:
        tensors["model.layers.1.mlp.down_proj.weight"] *= 8
    base = load_pretrained(folder, "float16", DEVICE)
    with pytest.raises(InputError, match=r"wider model\.dtype than float16"):
        run(base, tmp_path, max_steps=1)
    with pytest.raises(InputError, match="overflows in float16"):
        Decoder(base, lookup=True).generate("hello", max_new_tokens=6)
    with pytest.raises(InputError, match="overflows in float16"):
        list(Decoder(base).stream("hello", max_new_tokens=6))


def test_an_fp16_answer_may_still_end_in_token_zero(tiny_folder):
    decoder = Decoder(load_pretrained(tiny_folder, "float16", DEVICE))
    results = decoder.generate([[5]] * 256, max_new_tokens=1, temperature=9, seed=0, batch_size=256)
    assert [0] in [result.token_ids for result in results]


@pytest.mark.parametrize("kind", ["eagle3", "redrafter_attn"])
def test_a_saved_head_records_the_hidden_states_that_it_reads(tiny, tmp_path, kind):
    random_head(tiny, kind, layers=None).save_pretrained(tmp_path)
    recorded = json.loads((tmp_path / "config.json").read_bytes())["options"]["layers"]
    head, row = load_head(tmp_path).for_decoding(tiny.model), pack(CORPUS, [3]).to(DEVICE)
    with torch.no_grad():
        features = tiny.model.forward(row.tokens, row.positions, layers=head.layers)[1]
        states = reference_model(tiny)(row.tokens, output_hidden_states=True).hidden_states
    expected = torch.cat([states[index] for index in (*recorded, -1)], -1)  # the last is normed
    torch.testing.assert_close(features, expected, atol=1e-3, rtol=0)
