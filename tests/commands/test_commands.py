import json
import logging
import shutil
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

import drafthead
from drafthead import cli, load_head
from tests.commands.running import (
    CHATS,
    EVAL,
    TRAIN,
    Outcome,
    assert_one_sentence,
    command,
    evaluate,
    losses,
    succeed,
    train,
)
from tests.helpers import ROOT, run_python, save_apple_head, save_tiny_model, write_jsonl


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    refusal = Mock(side_effect=OSError("Repository Not Found.\nPlease check its name."))
    monkeypatch.setattr("huggingface_hub.snapshot_download", refusal)


@pytest.fixture(scope="module")
def head(tiny_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    train(folder, tiny_folder)
    return folder / "run/head"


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


def test_no_head_scores_exactly_one_token_per_step(tiny_folder, tmp_path):
    results, _ = evaluate(tmp_path, "head=none", f"model.name={tiny_folder}")
    assert (results["tokens_per_step"], results["tree"]) == (1, None)


def test_eval_takes_a_tree_and_sampling_settings(tmp_path, head):
    sampling = ["temperature=0.8", "top_k=9", "top_p=0.9"]
    results, _ = evaluate(tmp_path, f"head={head}", "tree=beam", "tree.width=3", *sampling)
    greedy, _ = evaluate(tmp_path, f"head={head}", "tree.nodes=5")
    assert (results["tree"]["kind"], results["tree"]["width"]) == ("beam", 3)
    assert greedy["tree"]["nodes"] == 5
    assert results["equal_to_plain"] == 2
    assert results["answers"][0]["token_ids"] != greedy["answers"][0]["token_ids"]


def test_an_apple_head_needs_its_model_named(tiny_folder, tmp_path):
    save_apple_head(tmp_path / "apple")
    assert_one_sentence(command(tmp_path, "eval", "head=apple"), "model.name=")
    results, _ = evaluate(tmp_path, "head=apple", f"model.name={tiny_folder}")
    assert results["equal_to_plain"] == 2
    assert results["head_parameters"] > 0


def test_a_second_run_into_one_folder_loses_nothing(tiny_folder, tmp_path):
    def contents():
        return {path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()}

    train(tmp_path, tiny_folder)
    evaluate(tmp_path)
    (tmp_path / "run/head/notes.txt").write_text("mine")
    before = contents()
    train(tmp_path, tiny_folder, "seed=1")
    evaluate(tmp_path)
    assert before < contents()


def test_paths_may_have_spaces_accents_and_brackets(tiny_folder, tmp_path):
    odd = Path("Zoë's données [v2] (a, b)")
    shutil.copytree(tiny_folder, tmp_path / odd / "modèle")
    chats = odd / "chats [1].jsonl"
    write_jsonl(tmp_path / chats, CHATS)
    paths = [f"data.path={chats}", f"data.cache_dir={odd}/cache", f"output_dir={odd}/run"]
    train(tmp_path, odd / "modèle", *paths)
    results, _ = evaluate(tmp_path, f"head={odd}/run/head", f"bench.path={chats}")
    assert results["model"] == str((tmp_path / odd / "modèle").resolve())
    assert results["prompts"] == 2


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (["train", "data.path=absent.jsonl"], "absent.jsonl"),
        (["eval", "head=none", "bench.path=absent.jsonl"], "absent.jsonl"),
        (["eval", "head=./absent"], "absent"),
        (["eval"], "head="),
        (["train", "model.name=./absent"], "absent"),
        (["train", "model.name=nobody/nothing"], "nobody/nothing"),
        (["eval", "head=none", "model.name=nobody/nothing"], "nobody/nothing"),
    ],
    ids=str,
)
def test_a_missing_file_or_an_unknown_model_gets_one_sentence(tmp_path, arguments, named):
    assert_one_sentence(command(tmp_path, *arguments), named)


def test_a_head_made_for_another_model_gets_one_sentence(tmp_path, head):
    other = save_tiny_model(tmp_path / "other", seed=1)
    outcome = command(tmp_path, "eval", f"head={head}", f"model.name={other}")
    assert_one_sentence(outcome, "The head was made for", str(other))
    results, _ = evaluate(tmp_path, f"head={head}", f"model.name={other}", "allow_other_base=true")
    assert results["equal_to_plain"] == 2


def test_a_prompt_longer_than_the_context_gets_one_sentence(tmp_path, head):
    write_jsonl(tmp_path / "long.jsonl", [{"turns": ["short"]}, {"turns": ["long " * 100]}])
    outcome = command(tmp_path, "eval", f"head={head}", "bench.path=long.jsonl")
    assert_one_sentence(outcome, "long.jsonl, line 2", "context of 384")


@pytest.mark.parametrize(
    ("name", "setting", "named"),
    [
        ("train", "train.max_stepz=3", "max_stepz is not a setting; the nearest is train.max_s"),
        ("train", "lr=1e-3", "the nearest is optimizer.lr"),
        ("train", "+train.max_stepz=3", "max_stepz"),
        ("train", "drafter=eagle3 drafter.norm_output=true", "write +drafter.norm_output="),
        ("train", "bench=gsm8k", "bench is not a setting"),
        ("train", "init_head=${nothing}", "nothing"),
        ("train", "+drafter.layerz=3", "layerz"),
        ("train", "drafter=redrafterr", "redrafter_attn, not 'redrafterr'"),
        ("eval", "temprature=1", "temprature is not a setting; the nearest is temperature"),
        ("eval", "-m temprature=1,2", "the nearest is temperature"),
        ("eval", "+temprature=1", "temprature"),
        ("eval", "+model.dtyp=fp16", "dtyp"),
        ("eval", "zzz=4", "--help lists them"),
        ("eval", "tree=beam tree.nodes=4", "tree.nodes is not a setting of the tree that"),
        ("eval", "tree.nodes=4,8", "add -m for a sweep"),
        ("eval", "outputs/run", "key=value pairs"),
        ("eval", "~tree", "leave out ~tree"),
        ("eval", "bench.split=a(b", "needs quotes"),
    ],
)
def test_a_misspelt_key_is_an_error(tiny_folder, tmp_path, head, name, setting, named):
    usual = TRAIN if name == "train" else [*EVAL, f"head={head}"]
    outcome = command(tmp_path, name, *setting.split(), f"model.name={tiny_folder}", *usual)
    assert_one_sentence(outcome, named)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("train", "train.max_steps=0"),
        ("train", "optimizer.lr=fast"),
        ("train", "loss.depth=0"),
        ("train", "drafter.num_layers=-1"),
        ("train", "data.mix=3"),
        ("train", "seed=-1"),
        ("eval", "tree.nodes=0"),
        ("eval", "temperature=-1"),
        ("eval", "max_new_tokens=ten"),
        ("eval", "bench.limit=0"),
        ("eval", "model.dtype=int4"),
    ],
)
def test_a_bad_value_gets_one_sentence(tiny_folder, tmp_path, head, name, setting):
    usual = TRAIN if name == "train" else [*EVAL, f"head={head}"]
    outcome = command(tmp_path, name, f"model.name={tiny_folder}", *usual, setting)
    assert_one_sentence(outcome, setting.partition("=")[0].rpartition(".")[2])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--help"], ["train", "eval"]),
        (["--version"], [drafthead.__version__]),
        (["train", "--help"], ["max_steps", "redrafter"]),
        (["eval", "--help"], ["max_new_tokens", "beam"]),
    ],
    ids=str,
)
def test_help_lists_what_there_is_and_writes_nothing(
    tmp_path, monkeypatch, capsys, arguments, words
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["drafthead", *arguments])
    monkeypatch.setattr(logging.getLogger("drafthead"), "handlers", [])
    with pytest.raises(SystemExit) as stop:
        cli.main()
    out = capsys.readouterr().out
    assert not stop.value.code
    assert all(word in out for word in words)
    assert not list(tmp_path.iterdir())


def test_the_scripts_train_and_evaluate_from_any_folder(tiny_folder, tmp_path):
    settings = ["device=cpu", f"model.name={tiny_folder}", *TRAIN]
    trained = run_python(ROOT / "train.py", *settings, cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    evaluated = run_python(ROOT / "eval.py", "device=cpu", *EVAL, cwd=tmp_path)
    assert evaluated.returncode == 0, evaluated.stderr
    assert "Using the latest head" in evaluated.stderr
    assert len(list(tmp_path.glob("outputs/*/results.json"))) == 1


def test_a_script_that_fails_prints_its_sentence_and_nothing_else(tmp_path):
    failed = run_python(ROOT / "train.py", "device=cpu", "data.path=absent.jsonl", cwd=tmp_path)
    assert_one_sentence(Outcome(failed.returncode, failed.stdout, failed.stderr), "absent.jsonl")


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
    assert outcome.out.count("2 prompts of q.txt") == 5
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


def test_lookup_runs_without_a_head(tiny_folder, tmp_path):
    results, outcome = evaluate(tmp_path, "head=none", f"model.name={tiny_folder}", "lookup=true")
    assert results["tokens_per_step"] > 1
    assert results["equal_to_plain"] == 2
    assert f"tree of {results['tree']['nodes']} nodes, with lookup" in outcome.out
