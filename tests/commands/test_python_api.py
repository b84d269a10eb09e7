"""`drafthead.train` and `drafthead.evaluate`."""

import json
import shutil

import pytest
import torch
import yaml
from hydra import compose, initialize_config_module
from transformers import AutoModelForCausalLM, AutoTokenizer

import drafthead
from drafthead.drafters.medusa import Medusa
from tests.commands import running
from tests.commands.running import EVAL, TRAIN
from tests.training.test_losses import Mixed


class Outside(Medusa):
    pass


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_train_and_evaluate_do_what_the_commands_do(tiny_folder, tmp_path):
    running.train(tmp_path, tiny_folder, "drafter=medusa", "drafter.heads=2", "seed=3")
    settings = {"model": {"name": tiny_folder}, "drafter": "medusa", "device": "cpu", "seed": 3}
    head = drafthead.train(*TRAIN, "drafter.heads=2", output_dir=tmp_path / "é ${x}", **settings)
    assert head == tmp_path / "é ${x}/head"
    weights = [
        (folder / "model.safetensors").read_bytes() for folder in (head, tmp_path / "run/head")
    ]
    assert weights[0] == weights[1]
    wanted, _ = running.evaluate(tmp_path, "head=run", "tree=beam", "temperature=0.5")
    results = drafthead.evaluate(*EVAL, head=head, tree="beam", temperature=0.5, device="cpu")
    assert [a["runs"] for a in results["answers"]] == [a["runs"] for a in wanted["answers"]]
    (written,) = tmp_path.glob("outputs/eval-*/results.json")
    assert results == json.loads(written.read_bytes())


def test_a_class_is_a_drafter_and_each_call_has_its_own_folder(tiny_folder):
    drafter = {"_target_": Outside, "heads": 2}
    settings = {"model": {"name": tiny_folder}, "drafter": drafter, "device": "cpu"}
    heads = [drafthead.train(*TRAIN, **settings) for _ in range(2)]
    assert heads[0] != heads[1]
    assert all(type(drafthead.load_head(head, allow_code=True)) is Outside for head in heads)
    assert drafthead.evaluate(*EVAL, allow_code=True, device="cpu")["equal_to_plain"] == 2


def test_a_class_as_loss_or_optimizer_keeps_the_settings_of_the_loop(tiny_folder):
    classes = {"loss": {"_target_": Mixed, "fused": True}, "optimizer": torch.optim.RMSprop}
    overrides = [*TRAIN, "loss.depth=2", "optimizer.lr=1e-4"]
    head = drafthead.train(*overrides, model={"name": tiny_folder}, device="cpu", **classes)
    config = yaml.safe_load((head.parent / "config.yaml").read_text())
    assert (config["loss"]["depth"], config["optimizer"]["lr"]) == (2, 1e-4)
    assert config["loss"]["kind"] is config["optimizer"]["kind"] is None
    assert config["optimizer"]["_target_"].endswith("RMSprop")


def test_a_model_and_a_head_in_memory_need_no_files_and_stay_as_they_are(tiny_folder, tmp_path):
    shutil.copytree(tiny_folder, gone := tmp_path / "gone")
    model = AutoModelForCausalLM.from_pretrained(gone)
    held = {"name": model, "tokenizer": AutoTokenizer.from_pretrained(gone)}
    shutil.rmtree(gone)
    folder = drafthead.train(*TRAIN, model=held, evals={"after": " ".join(EVAL)})
    head = drafthead.load_head(folder)
    before = [weight.clone() for part in (model, head) for weight in part.parameters()]

    wanted = json.loads((folder.parent / "after/results.json").read_bytes())
    results = drafthead.evaluate(*EVAL, "mode=replay", model=held, head=head)
    assert [a["runs"] for a in results["answers"]] == [a["runs"] for a in wanted["answers"]]
    assert (results["config"]["head"], results["config"]["device"]) == ("<in memory>", "cpu")

    tuned = drafthead.train(*TRAIN, "optimizer.lr=1e-5", model=held, init_head=head, seed=1)
    assert 0 < (drafthead.load_head(tuned).output(0) - head.output(0)).abs().max() < 1e-3
    after = [weight for part in (model, head) for weight in part.parameters()]
    assert all(torch.equal(a, b) and a.grad is None for a, b in zip(after, before, strict=True))


def test_a_decoder_lends_its_model(tiny, trained_head, monkeypatch):
    decoder = drafthead.Decoder(tiny, trained_head)
    monkeypatch.delattr("drafthead.models.loading.pretrained._from_checkpoint")
    results = drafthead.evaluate(*EVAL, model=decoder, head=trained_head, tree={"nodes": 8})
    assert results["tokens_per_step"] > 1
    assert results["config"]["model"]["name"] == tiny.model.spec.name
    for settings, cause in [
        ({"model": {"name": decoder, "quant": "int8"}}, "leave out model.quant"),
        ({"model": {"name": decoder, "dtype": "float16"}}, "leave out model.dtype"),
        ({"model": decoder, "init_head": decoder.head}, "frozen"),
        ({"model": torch.nn.Linear(1, 1)}, "not a causal language model"),
        ({"drafter": trained_head}, "as init_head"),
    ]:
        with pytest.raises(drafthead.InputError, match=cause):
            drafthead.train(*TRAIN, **settings)


def test_a_config_folder_is_found_and_the_callers_hydra_is_left_alone(tiny_folder, tmp_path):
    (folder := tmp_path / "my configs, v2/experiment").mkdir(parents=True)
    (folder / "mine.yaml").write_text(
        "# @package _global_\nseed: 7\nevals: {after: " + " ".join(EVAL) + "}"
    )
    settings = {"model": {"name": tiny_folder}, "experiment": "mine", "device": "cpu"}
    with initialize_config_module("drafthead.configs", version_base="1.3"):
        head = drafthead.train(*TRAIN, config_dir=folder.parent, **settings)
        assert compose("eval").seed == 0
    assert yaml.safe_load((head.parent / "config.yaml").read_text())["seed"] == 7
    assert (head.parent / "after/results.json").exists()


@pytest.mark.parametrize(
    ("overrides", "settings", "cause"),
    [
        (["sede=1"], {}, "sede"),
        (["-m"], {}, "An override"),
        ([{"seed": 1}], {}, "An override"),
        ([], {"sede": 1}, "sede is not a setting"),
        ([], {"train": {"steps": 1}}, "train.steps is not a setting"),
        ([], {"drafter": "nothing"}, "drafter must be one of .*, not 'nothing'"),
        (["logger=false"], {}, "logger must be one of local, wandb, not false"),
        ([], {"model": 3}, "model is a group"),
        ([], {"init_head": object()}, "init_head must be"),
        ([], {"resume": True}, "output_dir"),
        ([], {"config_dir": "nowhere"}, "not a folder"),
    ],
)
def test_a_bad_setting_is_an_input_error(overrides, settings, cause, tmp_path):
    with pytest.raises(drafthead.InputError, match=cause):
        drafthead.train(*overrides, **settings)
    assert not list(tmp_path.iterdir())
