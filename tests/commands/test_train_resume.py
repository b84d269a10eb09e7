import random
import time
from unittest.mock import Mock

import pytest
import torch
import yaml

from drafthead.training import budget
from tests.commands.forking import finish, start, wait_for
from tests.commands.running import (
    CHATS,
    TRAIN,
    assert_one_sentence,
    command,
    evaluate,
    train,
)
from tests.helpers import write_jsonl
from tests.training.runs import contents, last_checkpoint, logged_metrics

LONG = [*TRAIN, "train.max_steps=24", "train.checks=4", "train.checkpoint_seconds=0"]


@pytest.fixture(scope="module")
def arguments(tiny_folder):
    return ["train", f"model.name={tiny_folder}", *LONG, "output_dir=run"]


@pytest.fixture(scope="module")
def unbroken(arguments, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    assert finish(start(folder, *arguments)) == 0, (folder / "log.txt").read_text()
    return folder / "run"


def assert_resumes_to(unbroken, folder, arguments):
    assert finish(start(folder, *arguments, "resume=true")) == 0, (folder / "log.txt").read_text()
    name = "head/model.safetensors"
    assert (folder / "run" / name).read_bytes() == (unbroken / name).read_bytes()
    ours, theirs = last_checkpoint(folder / "run"), last_checkpoint(unbroken)
    torch.testing.assert_close(ours.head, theirs.head, atol=0, rtol=0)
    assert logged_metrics(folder / "run") == logged_metrics(unbroken)


def test_a_run_killed_at_random_moments_ends_the_same_and_loses_nothing(
    arguments, unbroken, tmp_path
):
    (tmp_path / "run/head").mkdir(parents=True)
    earlier = {"head/config.json": b"{}", "head/model.safetensors": b"a head", "results.json": b"1"}
    for name, content in earlier.items():
        (tmp_path / "run" / name).write_bytes(content)
    moments, killed = random.Random(0), 0
    # Soon after the first text is written, the first step is saved, and the tenth and twentieth
    for sign in ["outputs/cache/*", *(f"run/checkpoints/step-{n}.*" for n in ("*", "??", "2?"))]:
        process = start(tmp_path, *arguments, "resume=true")
        wait_for(process, tmp_path, sign)
        time.sleep(moments.uniform(0, 0.1))
        process.kill()
        killed += finish(process) == -9
    assert killed
    assert_resumes_to(unbroken, tmp_path, arguments)
    assert set(earlier.values()) < set(contents(tmp_path / "run").values())


def test_sigterm_saves_and_a_full_disk_then_spoils_nothing(arguments, unbroken, tmp_path):
    process = start(tmp_path, *arguments)
    wait_for(process, tmp_path, "run/head")
    process.terminate()
    assert finish(process) == 143
    step = last_checkpoint(tmp_path / "run").state.step
    assert f"Saved after step {step}." in (tmp_path / "log.txt").read_text()

    kept = [tmp_path / "run/checkpoints", tmp_path / "run/head"]
    before = [contents(folder) for folder in kept]
    assert finish(start(tmp_path, *arguments, "resume=true", file_limit=20_000)) == 1
    assert (tmp_path / "log.txt").read_text().splitlines()[-1].startswith("Error: Cannot write run")
    assert [contents(folder) for folder in kept] == before
    assert_resumes_to(unbroken, tmp_path, arguments)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["resume=true"], "output_dir="),
        (["resume=outputs/run"], "true or false"),
        (["train.accumulate=0"], "train.accumulate"),
        (["train.checkpoint_seconds=-1"], "train.checkpoint_seconds"),
        (["init_head=./absent"], "absent"),
    ],
    ids=str,
)
def test_a_bad_setting_gets_one_sentence(tiny_folder, tmp_path, settings, cause):
    assert_one_sentence(command(tmp_path, "train", f"model.name={tiny_folder}", *settings), cause)


def test_a_quantized_run_says_so_and_resumes_only_as_such(tiny_folder, tmp_path):
    write_jsonl(tmp_path / "chats.jsonl", CHATS)
    data = ["data.path=chats.jsonl", "data.regenerate=false"]
    train(tmp_path, tiny_folder, *data, "model.quant=int8")
    again = [f"model.name={tiny_folder}", *TRAIN, *data, "output_dir=run", "resume=true"]
    refused = command(tmp_path, "train", *again)
    assert refused.status == 1
    assert "model.quant" in refused.err
    results, outcome = evaluate(tmp_path, "model.quant=int8", "report=false")
    assert results["quant"] == "int8"
    assert "with int8 weights" in outcome.out


def test_a_resumed_run_keeps_the_budget_that_it_recorded(tiny_folder, tmp_path, monkeypatch):
    nulls = ["data.conversations=null", "train.max_steps=null", "optimizer.lr=null"]
    monkeypatch.setattr(budget, "budget_for", lambda *_: budget.Budget(12, 2, 1e-3))
    assert "A rough estimate" in train(tmp_path, tiny_folder, *nulls).out
    monkeypatch.setattr(budget, "budget_for", lambda *_: budget.Budget(20, 3, 2e-3))
    assert "estimate" not in train(tmp_path, tiny_folder, *nulls, "resume=true").out
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_bytes())
    assert [config[group][key] for key, group in budget.GROUPS.items()] == [12, 2, 1e-3]


def test_a_run_stopped_while_writing_keeps_the_count_of_its_journal(
    tiny_folder, tmp_path, monkeypatch
):
    arguments = ["train", f"model.name={tiny_folder}", *TRAIN, "output_dir=run", "resume=true"]
    with monkeypatch.context() as patch:
        patch.setattr("drafthead.data.prepare.Corpus.save", Mock(side_effect=KeyboardInterrupt))
        assert command(tmp_path, *arguments, "data.conversations=12").status == 130
    monkeypatch.setattr(budget.with_budget, "__defaults__", (budget.Budget(12, 2, 1e-3),))
    monkeypatch.setattr(budget, "budget_for", lambda *_: budget.Budget(20, 2, 1e-3))
    assert "Resuming with the" in command(tmp_path, *arguments, "data.conversations=null").err
    assert (
        yaml.safe_load((tmp_path / "run/config.yaml").read_bytes())["data"]["conversations"] == 12
    )


def test_a_resumed_run_keeps_a_drafter_from_before_its_new_defaults(tiny_folder, tmp_path):
    earlier = ["drafter.layers=[0]", "~drafter.ngram_rows", "~drafter.ngram_width"]
    train(tmp_path, tiny_folder, "drafter=redrafter_attn", *earlier)
    train(tmp_path, tiny_folder, "drafter=redrafter_attn", "resume=true", "train.max_steps=9")
    recorded = yaml.safe_load((tmp_path / "run/config.yaml").read_bytes())
    assert recorded["drafter"]["layers"] == [0]
    assert recorded["train"]["max_steps"] == 9
    again = [f"model.name={tiny_folder}", *TRAIN, "output_dir=run", "resume=true"]
    wider = command(tmp_path, "train", *again, "drafter=redrafter_attn", "drafter.width=128")
    assert wider.status == 1
    assert "drafter.width=64, not 128" in wider.err
