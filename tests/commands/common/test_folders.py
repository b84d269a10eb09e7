import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest

import drafthead
from drafthead.commands.common.folders import new_folder
from drafthead.files import locked
from tests.commands.forking import finish, start, wait_for
from tests.commands.running import (
    CHATS,
    EVAL,
    TRAIN,
    assert_one_sentence,
    command,
    evaluate,
    succeed,
    train,
)
from tests.helpers import write_jsonl
from tests.training.runs import contents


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


def test_a_second_live_run_is_refused_and_a_killed_one_leaves_no_lock(tiny_folder, tmp_path):
    arguments = ["train", f"model.name={tiny_folder}", *TRAIN, "output_dir=run"]
    first = start(tmp_path, *arguments, "train.max_steps=1000000", "train.checkpoint_seconds=0")
    try:
        wait_for(first, tmp_path, "run/checkpoints/step-*")
        os.kill(first.pid, signal.SIGSTOP)
        for resume in ("resume=false", "resume=true"):
            assert_one_sentence(command(tmp_path, *arguments, resume), "Another run", "run;")
        assert not list(tmp_path.glob("run/*.1*"))  # nothing of the first was set aside
    finally:
        first.kill()
        finish(first)
    succeed(tmp_path, *arguments)


@pytest.mark.parametrize(
    ("lock", "arguments"),
    [
        ("eval", ["eval", *EVAL]),
        ("eval-sweep", ["eval", "-m", *EVAL, "tree.nodes=2,4"]),
        ("verify", ["verify", "bench.limit=1"]),
        ("bench", ["bench", "parts=batches"]),
    ],
)
def test_a_folder_that_another_run_holds_is_left_as_it_is(folder, lock, arguments):
    with locked(folder / "busy", lock):
        before = contents(folder / "busy")
        outcome = command(folder, *arguments, "head=head", "output_dir=busy")
        assert_one_sentence(outcome, "Another run is writing to busy")
        assert contents(folder / "busy") == before


def test_a_folder_takes_an_evaluation_while_it_trains(folder):
    with locked(folder / "run", "train"):
        assert evaluate(folder, "head=head")[0]["prompts"] == 2


def test_runs_that_start_in_the_same_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(8) as pool:
        folders = list(pool.map(new_folder, ["train"] * 16))
    assert len(set(folders)) == len(list(tmp_path.glob("outputs/train-*"))) == 16


def test_hydras_run_dir_says_where_results_go_unless_output_dir_does(folder, monkeypatch):
    succeed(folder, "eval", *EVAL, "head=head", "hydra.run.dir=seed_${seed}")
    succeed(folder, "eval", *EVAL, "head=head", "hydra.run.dir=.")
    succeed(folder, "eval", *EVAL, "head=head", "hydra.run.dir=unused", "output_dir=given")
    monkeypatch.chdir(folder)
    drafthead.evaluate(*EVAL, "hydra.run.dir=é (1)", head="head", device="cpu")
    found = {str(path.parent.relative_to(folder)) for path in folder.rglob("results.json")}
    assert found == {"seed_0", ".", "given", "é (1)"}


def test_a_run_resumes_in_hydras_run_dir(tiny_folder, tmp_path):
    arguments = ["train", f"model.name={tiny_folder}", *TRAIN, "hydra.run.dir=mine", "resume=true"]
    succeed(tmp_path, *arguments)
    assert "Resuming after step 4" in succeed(tmp_path, *arguments).err
    assert (tmp_path / "mine/head").is_dir()


@pytest.mark.parametrize(
    ("subdir", "points"), [([], ["0", "1"]), (["hydra.sweep.subdir=n${tree.nodes}"], ["n2", "n4"])]
)
def test_hydras_sweep_dir_says_where_a_sweep_goes(folder, subdir, points):
    settings = [*EVAL, "head=head", "tree.nodes=2,4", "hydra.sweep.dir=mine", *subdir]
    succeed(folder, "eval", "-m", *settings)
    assert sorted(path.parent.name for path in folder.glob("mine/*/results.json")) == points
    assert (folder / "mine/table.csv").exists()
    assert not list(folder.glob("outputs/eval-*"))
    succeed(folder, "report", "mine", "output_dir=report")
    assert (folder / "report/report.html").read_text("utf-8").count("The settings of") == 2


@pytest.mark.parametrize("umask", [0o002, 0o027], ids=oct)
def test_the_umask_decides_the_mode_of_everything_that_is_written(tiny_folder, tmp_path, umask):
    earlier = os.umask(umask)
    try:
        train(tmp_path, tiny_folder)
        evaluate(tmp_path, "mode=replay")
        succeed(tmp_path, "export", "apple", "head=run")
        drafthead.load_head(tmp_path / "run").save_pretrained(tmp_path / "saved")
    finally:
        os.umask(earlier)
    assert len(list(tmp_path.rglob("*.safetensors"))) == 6
    for path in tmp_path.rglob("*"):
        wanted = (0o777 if path.is_dir() else 0o666) & ~umask
        assert stat.S_IMODE(path.stat().st_mode) == wanted, path


@pytest.mark.parametrize("method", ["open", "stat"])
def test_a_file_that_may_not_be_read_is_not_called_missing(folder, method):
    original = getattr(Path, method)

    def denied(path, *args, **kwargs):  # a file's mode would not stop root
        if path.parts[-2:] == ("head", "model.safetensors"):
            raise PermissionError(13, "Permission denied", str(path))
        return original(path, *args, **kwargs)

    with patch.object(Path, method, denied):
        outcome = command(folder, "eval", *EVAL, "head=head")
    assert_one_sentence(outcome, "model.safetensors", "Permission denied")
