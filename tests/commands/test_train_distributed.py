import os
import signal

import pytest
import torch

from tests.commands.forking import finish, loopback, start_two, wait_for
from tests.commands.running import TRAIN, assert_one_sentence, command, succeed
from tests.helpers import DEVICE, ROOT, run_python
from tests.training.runs import CLOSE, last_checkpoint, last_weights, logged_metrics

SETTINGS = [*TRAIN, "drafter=eagle3", "loss=ce", "drafter.draft_vocab_size=30", "data.sampled=0.2"]


def test_two_launched_processes_write_and_train_as_one_with_twice_the_batch(
    tiny_folder, tmp_path, monkeypatch
):
    """With a GPU, both capture their steps, and share it if there is only one."""
    settings = [f"model.name={tiny_folder}", *SETTINGS, f"device={DEVICE.type}"]
    settings += ["model.dtype=float32", "optimizer=adamw", "optimizer.lr=5e-4", "train.max_steps=8"]
    one, two = tmp_path / "one", tmp_path / "two"
    for folder in (one, two):
        folder.mkdir()
    alone = [*settings, "train.batch_tokens=512", "output_dir=run"]
    if DEVICE.type == "cpu":
        succeed(one, "train", *alone)
    else:
        assert run_python(ROOT / "train.py", *alone, cwd=one).returncode == 0
    for name, value in (meeting := loopback()).items():
        monkeypatch.setenv(name, value)
    launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", "2"]
    launch += ["--main_process_port", meeting["MASTER_PORT"]]
    done = run_python(*launch, ROOT / "train.py", *settings, cwd=two)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("The best head") == 1

    (run,) = two.glob("outputs/train-*")
    (cached,) = two.glob("outputs/cache/*")
    assert cached.read_bytes() == (one / "outputs/cache" / cached.name).read_bytes()
    torch.testing.assert_close(last_weights(run), last_weights(one / "run"), **CLOSE)
    for ours, theirs in zip(logged_metrics(run), logged_metrics(one / "run"), strict=True):
        assert ours["tokens"] == theirs["tokens"]
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-3)


def test_a_signal_to_one_process_stops_both_and_they_resume(tiny_folder, tmp_path):
    # An epoch's last step may hold one answer, which leaves a process with nothing.
    arguments = ["train", f"model.name={tiny_folder}", *SETTINGS, "train.max_steps=40"]
    arguments += ["train.batch_tokens=32", "optimizer.lr=5e-4"]
    both = start_two(tmp_path, *arguments, "output_dir=run")
    wait_for(both[0], tmp_path, "run/metrics.jsonl")
    os.kill(both[1].pid, signal.SIGTERM)
    assert [finish(process) for process in both] == [143, 143]
    assert last_checkpoint(tmp_path / "run").state.step < 40

    both = start_two(tmp_path, *arguments, "output_dir=run", "resume=true", "seed=1")
    assert [finish(process) for process in both] == [1, 1]
    assert "seed=0, not 1" in (tmp_path / "log1.txt").read_text()

    both = start_two(tmp_path, *arguments, "output_dir=run", "resume=true")
    assert [finish(process) for process in both] == [0, 0]
    succeed(tmp_path, *arguments, "output_dir=alone", "train.accumulate=2")
    torch.testing.assert_close(*(last_weights(tmp_path / n) for n in ("run", "alone")), **CLOSE)


def test_a_sweep_in_several_processes_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert_one_sentence(command(tmp_path, "train", "-m", "seed=0,1"), "sweep")
