import json

import pytest
import torch
import yaml

from drafthead import load_head
from tests.commands.running import (
    CHATS,
    TRAIN,
    assert_one_sentence,
    command,
    evaluate,
    losses,
    succeed,
    train,
)
from tests.helpers import ROOT, save_apple_head, save_tiny_model, write_jsonl
from tests.training.runs import contents


@pytest.mark.parametrize("loss", ["ce", "kl"])
def test_a_head_trained_on_self_written_text_learns_and_is_evaluated(tiny_folder, tmp_path, loss):
    budget = ["train.max_steps=100", "optimizer.lr=0.002"]
    train(tmp_path, tiny_folder, "drafter=redrafter", f"loss={loss}", *budget)
    assert sum(losses(tmp_path)[-3:]) / 3 < 0.85 * losses(tmp_path)[0]  # each is one noisy row

    results, outcome = evaluate(tmp_path, "bench.transformers_prompts=1")
    assert f"latest head, {(tmp_path / 'run/head').resolve()}" in outcome.err
    assert results["tokens_per_step"] > 1.1
    assert results["equal_to_plain"] == results["prompts"] == 2
    plain = results["plain_tokens_per_second"]
    assert results["speedup"] == pytest.approx(results["tokens_per_second"] / plain)
    for key in ("time_to_first_token", "end_to_end_speedup", "speedup_over_transformers"):
        assert results[key] > 0
    assert f"{results['tokens_per_step']:.2f}" in outcome.out
    assert "speedup on this hardware" in outcome.out


@pytest.mark.parametrize("regenerate", [True, False])
def test_training_on_a_file_learns_its_answers_or_the_models(
    tiny, tiny_folder, tmp_path, regenerate
):
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    data = ["data.path=chats.jsonl", f"data.regenerate={regenerate}", "drafter.draft_vocab_size=12"]
    train(tmp_path, tiny_folder, *data, "loss=ce", "train.max_steps=30", "optimizer.lr=0.01")
    assert losses(tmp_path)[-1] < losses(tmp_path)[0]
    vocabulary = tiny.chat.decode(load_head(tmp_path / "run/head").token_ids.tolist())
    assert (set(vocabulary) <= set("the answer is, as ever.")) != regenerate


def test_the_seed_decides_the_head(tiny_folder, tmp_path, head):
    for seed in (0, 1):
        train(tmp_path, tiny_folder, f"seed={seed}")
        weights = (tmp_path / "run/head/model.safetensors").read_bytes()
        assert (weights == (head / "model.safetensors").read_bytes()) == (seed == 0)


def test_answers_too_short_to_fill_every_depth_still_train(tiny_folder, tmp_path):
    train(tmp_path, tiny_folder, "data.answer_tokens=2", "drafter=redrafter_attn")
    assert len(load_head(tmp_path / "run").calibration) == 1


def test_a_rerun_that_diverges_leaves_the_earlier_head_in_place(tiny_folder, tmp_path):
    train(tmp_path, tiny_folder)
    before = (tmp_path / "run/head/model.safetensors").read_bytes()
    arguments = ["drafter=eagle3", "optimizer.lr=1e30", "train.checks=1", "output_dir=run"]
    assert command(tmp_path, "train", f"model.name={tiny_folder}", *TRAIN, *arguments).status == 1
    assert (tmp_path / "run/head/model.safetensors").read_bytes() == before


def test_an_experiment_trains_then_evaluates_on_the_questions(tiny_folder, tmp_path):
    (tmp_path / "q.txt").write_text("how far is it?\nwhy not?\n")
    outcome = train(tmp_path, tiny_folder, "experiment=flagship", "questions=q.txt")
    assert outcome.out.count("Prompts from q.txt: 2.") == 5
    runs = {p.parent.name: json.loads(p.read_bytes()) for p in tmp_path.glob("run/*/results.json")}
    assert (runs["greedy"]["lookup"], runs["lookup"]["lookup"]) == (False, True)
    assert runs["sampled"]["config"]["temperature"] == 0.8
    assert [results["equal_to_plain"] for results in runs.values()] == [2] * len(runs)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("+evals.a='temperature=-1'", "temperature"),
        ("+evals.a=3", "evals.a"),
        ("+evals.head=''", "evals.head"),
        ("data.cache_dir=null", "cache_dir"),
        ("drafter._target_=json.Nope", "Nope"),
        ("drafter._target_=null", "drafter"),
        ("tree.kind=[a]", "kind"),
        ("data.path=", "empty"),
        ("loss=regression", "as wide as the base model's states"),
        ("loss=dspark", "only drafter=dspark"),
        ("loss=dflash2", "only drafter=dflash2"),
        ("loss=dspine", "only drafter=dspine"),
    ],
)
def test_a_setting_that_cannot_work_fails_before_training(tiny_folder, tmp_path, setting, cause):
    assert_one_sentence(command(tmp_path, "train", f"model.name={tiny_folder}", setting), cause)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_the_drafter_in_the_manual_trains_and_decodes(tiny_folder, tmp_path, monkeypatch):
    manual = (ROOT / "docs/drafters.md").read_text()
    code, settings = (
        manual.split(f"```{kind}\n")[1].split("```")[0] for kind in ("python", "yaml")
    )
    (tmp_path / "mine.py").write_text(code)
    (tmp_path / "my_configs/drafter").mkdir(parents=True)
    (tmp_path / "my_configs/drafter/mine.yaml").write_text(settings)
    monkeypatch.syspath_prepend(tmp_path)
    arguments = [f"model.name={tiny_folder}", *TRAIN, "output_dir=run", "drafter=mine"]
    succeed(tmp_path, "train", "--config-dir", "my_configs", *arguments)
    assert_one_sentence(command(tmp_path, "eval", "head=run"), "allow_code")
    results, _ = evaluate(tmp_path, "head=run", "allow_code=true")
    assert results["equal_to_plain"] == 2


@pytest.fixture(scope="module")
def first(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    attention = ["drafter=redrafter_attn", "drafter.draft_vocab_size=30"]
    train(folder, tiny_folder, *attention, "train.max_steps=20")
    return folder


def test_fine_tuning_starts_from_the_heads_weights_and_vocabulary(tiny_folder, first, tmp_path):
    before = contents(first / "run")
    gently = ["optimizer.lr=1e-6", "data.seed=1", "seed=1", "model=of_head"]
    train(tmp_path, "null", f"init_head={first / 'run'}", *gently)
    old, new = (load_head(folder / "run").state_dict() for folder in (first, tmp_path))
    torch.testing.assert_close(new, old, atol=1e-5, rtol=0)
    assert not torch.equal(new["read.weight"], old["read.weight"])
    assert contents(first / "run") == before


def test_a_head_moves_to_another_base_model_only_on_request(first, tmp_path):
    other, head = save_tiny_model(tmp_path / "other", seed=1), f"init_head={first / 'run'}"
    outcome = command(tmp_path, "train", f"model.name={other}", head)
    assert_one_sentence(outcome, "allow_other_base", "model=of_head")
    train(tmp_path, other, head, "allow_other_base=true")
    results, _ = evaluate(tmp_path)
    assert results["model"] == str(other.resolve())


@pytest.mark.parametrize("setting", ["drafter=medusa", "drafter.draft_vocab_size=9"])
def test_a_drafter_other_than_the_heads_is_refused(first, tmp_path, setting):
    assert_one_sentence(command(tmp_path, "train", f"init_head={first / 'run'}", setting), setting)


def test_an_apple_head_is_fine_tuned_into_one_of_ours(tiny_folder, tmp_path):
    save_apple_head(tmp_path / "apple [1]")
    train(tmp_path, tiny_folder, "init_head=apple [1]", "train.max_steps=20")
    assert losses(tmp_path)[-1] < losses(tmp_path)[0]
    assert load_head(tmp_path / "run").base.name == str(tiny_folder.resolve())


def test_the_recorded_settings_are_those_that_ran(tiny_folder, tmp_path):
    ignored = ["loss.depth=2", "optimizer=muon", "optimizer.kind=adamw", "optimizer.adamw_lr=0.5"]
    outcome = train(tmp_path, tiny_folder, "drafter=medusa", "drafter.heads=4", *ignored)
    assert "loss.depth is 4" in outcome.err
    record = json.loads((tmp_path / "run/head/config.json").read_bytes())["training"]
    for config in (record["config"], yaml.safe_load((tmp_path / "run/config.yaml").read_text())):
        assert config["loss"]["depth"] == len(record["loss_by_depth"]) == 4
        assert config["optimizer"]["adamw_lr"] is None
