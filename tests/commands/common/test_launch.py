import logging
import sys

import pytest

import drafthead
from drafthead import cli
from tests.commands.running import (
    EVAL,
    TRAIN,
    Outcome,
    assert_one_sentence,
    command,
    succeed,
)
from tests.helpers import ROOT, run_python, write_jsonl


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


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["eval", "mode=fast"], "mode"),
        (["eval", "bench.turns=0"], "bench.turns"),
        (["tune", "tune.nodes=[]"], "tune.nodes"),
        (["tune", "tune.batch_sizes=0"], "tune.batch_sizes"),
        (["tune", "data.regenerate=false"], "data.regenerate"),
        (["verify", "temperature=0"], "temperature"),
        (["verify", "tree.nodes=1", "bench.limit=1"], "nothing to verify"),
    ],
    ids=str,
)
def test_a_setting_that_cannot_work_gets_one_sentence(folder, arguments, cause):
    assert_one_sentence(command(folder, *arguments, "head=head"), cause)


def test_escape_codes_in_a_users_file_reach_the_terminal_as_text(folder):
    code = "\x1b[2J\x9b\x07"
    write_jsonl(folder / "q.jsonl", [{"turns": ["why?"], "category": f"a{code}"}])
    write_jsonl(folder / "bad.jsonl", [{code: 1}])
    table = succeed(folder, "eval", *EVAL, "head=head", "bench.path=q.jsonl")
    assert r"a\x1b[2J" in table.out
    error = command(folder, "eval", *EVAL, f"head=./{code}")
    sweep = command(folder, "eval", "-m", *EVAL, "head=head", f"bench.path=bad.jsonl,{code}")
    for outcome in (table, error, sweep):
        assert r"\x1b" in outcome.out + outcome.err
        assert not set("\x1b\x9b\x07") & set(outcome.out + outcome.err)


@pytest.mark.parametrize("bug", ["int('a')", "None.a", "from json import nothing"])
def test_a_bug_in_a_users_module_keeps_its_traceback(tiny_folder, tmp_path, monkeypatch, bug):
    (tmp_path / "buggy.py").write_text(bug)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises((ValueError, AttributeError, ImportError)) as raised:
        command(tmp_path, "train", f"model.name={tiny_folder}", "drafter._target_=buggy.Mine")
    assert raised.traceback[-1].path == tmp_path / "buggy.py"
