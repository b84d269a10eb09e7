import errno
import math
import os
import shutil
import signal
import threading
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load, save_file

from drafthead import InputError, load_head
from drafthead.data.corpus import Corpus
from drafthead.drafters.redrafter import ReDrafter
from drafthead.training import trainer
from drafthead.training.checkpoints import FORMAT_VERSION, Checkpoint, TrainState
from tests.helpers import cut_short, random_head
from tests.training.runs import (
    CAPTURED,
    CORPUS,
    SAME,
    before_step,
    contents,
    killed_after,
    last_checkpoint,
    last_weights,
    logged_metrics,
    run,
)

EARLIER = {"head/config.json": b"{}", "head/model.safetensors": b"a head", "results.json": b"1"}


class WithDropout(ReDrafter):
    def step(self, state, embeddings, depth, context):
        return super().step(state, F.dropout(embeddings, 0.5, self.training), depth, context)


@pytest.fixture(scope="module")
def unbroken(tiny, tmp_path_factory):
    run(tiny, folder := tmp_path_factory.mktemp("unbroken"))
    return last_weights(folder)


@pytest.fixture
def killed(tiny, tmp_path):
    with killed_after(3):
        run(tiny, tmp_path)
    return tmp_path


@pytest.mark.parametrize("capture", CAPTURED)
@pytest.mark.parametrize(
    ("kind", "optimizer", "accumulate"),
    [
        ("redrafter", "adamw", 1),
        ("redrafter_attn", "muon", 1),
        ("eagle3", "muon", 2),
        ("medusa", "adamw", 2),
    ],
)
def test_three_steps_a_kill_and_three_more_equal_six(
    tiny, tmp_path, kind, optimizer, accumulate, capture
):
    def train(name, resume=False):
        torch.manual_seed(resume)
        head = random_head(tiny, kind, draft_vocab_size=30)
        settings = {"optimizer": optimizer, "accumulate": accumulate, "capture": capture}
        return run(tiny, tmp_path / name, head, resume, checks=3, **settings)

    train("whole")
    with killed_after(3):
        train("parts")
    assert last_checkpoint(tmp_path / "parts").state.step == 3
    train("parts", resume=True)
    whole, parts = (last_checkpoint(tmp_path / name) for name in ("whole", "parts"))
    torch.testing.assert_close(parts.head, whole.head, **SAME)
    torch.testing.assert_close(parts.optimizer, whole.optimizer, **SAME)
    for ours, theirs in zip(
        logged_metrics(tmp_path / "parts"), logged_metrics(tmp_path / "whole"), strict=True
    ):
        assert (ours["step"], ours["tokens"]) == (theirs["step"], theirs["tokens"])
        assert ours["loss"] == pytest.approx(theirs["loss"], abs=SAME["atol"])
    assert {p.name for p in (tmp_path / "parts").iterdir()} == {
        "checkpoints",
        "head",
        "metrics.jsonl",
    }


@pytest.mark.parametrize("capture", CAPTURED)
def test_dropout_goes_on_with_the_random_state_that_it_had(tiny, tmp_path, capture):
    def train(name, resume=False):
        torch.manual_seed(0)
        head = WithDropout(tiny.model.spec, exit_dim=None, num_layers=1, rnn=True)
        run(tiny, tmp_path / name, head, resume, capture=capture)

    train("whole")
    with killed_after(3):
        train("parts")
    train("parts", resume=True)
    torch.testing.assert_close(*(last_weights(tmp_path / n) for n in ("whole", "parts")), **SAME)


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_signal_saves_the_step_under_way_and_then_stops(
    tiny, tmp_path, unbroken, caplog, number, ending
):
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    try:
        with before_step(3, partial(signal.raise_signal, number)), pytest.raises(ending):
            run(tiny, tmp_path, checkpoint_seconds=None)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, earlier)
    assert last_checkpoint(tmp_path).state.step == 3
    assert f"resume=true output_dir={tmp_path}" in caplog.text
    run(tiny, tmp_path, resume=True)
    torch.testing.assert_close(last_weights(tmp_path), unbroken, **SAME)


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def pickle(path):
    torch.save({"step": 3}, path)


@pytest.mark.parametrize("damage", [cut_short, flip_a_bit, pickle])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tiny, killed, unbroken, caplog, damage):
    names = sorted(path.name for path in (killed / "checkpoints").iterdir())
    assert names == ["step-2.safetensors", "step-3.safetensors"]
    damage(killed / "checkpoints/step-3.safetensors")
    run(tiny, killed, resume=True)
    assert "step-3.safetensors is damaged" in caplog.text
    torch.testing.assert_close(last_weights(killed), unbroken, **SAME)


def test_with_no_whole_checkpoint_the_run_does_not_quietly_start_again(tiny, killed):
    for path in (killed / "checkpoints").iterdir():
        cut_short(path)
    with pytest.raises(InputError, match=r"step-2\.safetensors is damaged"):
        run(tiny, killed, resume=True)


def test_a_newer_checkpoint_is_refused_by_name(tiny, killed):
    path = killed / "checkpoints/step-3.safetensors"
    save_file(load(path.read_bytes()) | {"format_version": torch.tensor(FORMAT_VERSION + 1)}, path)
    with pytest.raises(InputError, match=rf"step-3.* format version {FORMAT_VERSION + 1}.*upgrade"):
        run(tiny, killed, resume=True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"head": "medusa"}, "drafter=redrafter, not medusa"),
        ({"seed": 1}, "seed=0, not 1"),
        ({"optimizer": "muon"}, "optimizer.kind=adamw"),
        ({"loss": "ce"}, "loss.kind=kl"),
        ({"accumulate": 2}, "processes=64, not 128"),
        ({"corpus": Corpus(CORPUS.tokens[::-1].copy(), CORPUS.spans)}, "other data"),
    ],
)
def test_resuming_as_another_run_is_refused_and_changes_no_file(tiny, killed, change, cause):
    before = contents(killed)
    with pytest.raises(InputError, match=cause):
        run(tiny, killed, resume=True, **change)
    assert contents(killed) == before


def test_a_run_may_resume_in_smaller_micro_batches(tiny, killed, unbroken):
    run(tiny, killed, resume=True, batch_tokens=32, accumulate=2)
    torch.testing.assert_close(last_weights(killed), unbroken, atol=1e-3, rtol=0)


def test_a_finished_run_is_left_as_it_is_until_its_limit_is_raised(tiny, tmp_path, caplog):
    best, before = run(tiny, tmp_path), contents(tmp_path)
    assert run(tiny, tmp_path, resume=True) == best
    assert contents(tmp_path) == before
    shutil.rmtree(tmp_path / "head")
    assert run(tiny, tmp_path, resume=True)["tokens_per_step"] == best["tokens_per_step"]
    assert load_head(tmp_path).calibration
    run(tiny, tmp_path, resume=True, max_steps=8)
    assert "train.max_steps was 6, and is now 8" in caplog.text
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-8.safetensors"]


@pytest.mark.parametrize(("before", "after"), [(None, 0.5), (0.5, None)])
def test_a_resumed_run_validates_with_the_same_early_stop(tiny, tmp_path, before, after):
    run(tiny, tmp_path, max_steps=1, tree={"min_confidence": before})
    with pytest.raises(InputError, match=r"was started with tree\.min_confidence"):
        run(tiny, tmp_path, resume=True, tree={"min_confidence": after})


def test_a_time_limit_counts_the_time_before_the_kill(tiny, killed):
    path = killed / "checkpoints/step-3.safetensors"
    checkpoint = Checkpoint.load(path)
    checkpoint.state.seconds = 1000
    checkpoint.save(path)
    best = run(tiny, killed, resume=True, max_steps=50, max_seconds=1000 + 1e-6)
    assert best["step"] <= 5


def test_a_worse_validation_after_resuming_does_not_replace_the_best_head(
    tiny, tmp_path, monkeypatch
):
    scores = iter([1.9, 1.2, 1.5])
    monkeypatch.setattr(trainer, "validate", lambda *_: {"tokens_per_step": next(scores)})
    with killed_after(3):
        run(tiny, tmp_path, checks=3)
    before = contents(tmp_path / "head")
    assert run(tiny, tmp_path, resume=True, checks=3)["step"] == 2
    assert contents(tmp_path / "head") == before


@pytest.mark.parametrize("where", ["loss", "gradient"])
def test_a_nan_never_overwrites_a_good_checkpoint(tiny, tmp_path, where):
    head = random_head(tiny)
    poison = {
        "loss": lambda: head.lm_head.weight.data.fill_(math.nan),
        "gradient": lambda: head.lm_head.weight.register_hook(lambda grad: grad * math.nan),
    }
    with before_step(4, poison[where]), pytest.raises(InputError, match=r"lower optimizer\.lr"):
        run(tiny, tmp_path, head)
    assert last_checkpoint(tmp_path).state.step == 3
    assert math.isfinite(run(tiny, tmp_path, resume=True, lr=0.001)["loss"])


@contextmanager
def before_each_change(action):
    """Within, `action` is called ahead of each rename, deletion and flush, but not of its own."""
    busy = threading.Lock()

    def watched(change, *args, **keywords):
        if busy.acquire(blocking=False):
            try:
                action()
            finally:
                busy.release()
        return change(*args, **keywords)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, partial(watched, getattr(os, name)))
        yield


@pytest.fixture
def rising(monkeypatch):
    """Each validation is better than the last, so each replaces the head."""
    metrics_of = TrainState.metrics
    monkeypatch.setattr(trainer, "validate", lambda *_: {})
    monkeypatch.setattr(
        TrainState, "metrics", lambda p: metrics_of(p) | {"tokens_per_step": p.step}
    )


def assert_resumes_to(whole, folder, tiny):
    torch.manual_seed(0)
    run(tiny, folder, random_head(tiny), resume=True, checks=2)
    torch.testing.assert_close(last_weights(folder), last_weights(whole), **SAME)
    torch.testing.assert_close(*(load_head(f).state_dict() for f in (folder, whole)), **SAME)
    assert [line["step"] for line in logged_metrics(folder)] == [3, 6]
    assert set(EARLIER.values()) < set(contents(folder).values())
    assert not list(folder.rglob(".*"))


def start_beside_earlier_files(tiny, folder):
    (folder / "head").mkdir(parents=True)
    for name, content in EARLIER.items():
        (folder / name).write_bytes(content)
    torch.manual_seed(0)
    run(tiny, folder, random_head(tiny), checks=2)


@pytest.mark.usefixtures("rising")
def test_a_kill_between_any_two_changes_on_disk_ends_the_same_and_loses_nothing(tiny, tmp_path):
    whole, left = tmp_path / "whole", []

    def copy_as_a_kill_would_leave_it():
        left.append(shutil.copytree(whole, tmp_path / str(len(left))))

    with before_each_change(copy_as_a_kill_would_leave_it):
        start_beside_earlier_files(tiny, whole)
    assert len(left) >= 20
    for folder in left:
        assert_resumes_to(whole, folder, tiny)


@pytest.mark.usefixtures("rising")
def test_a_disk_that_fills_at_any_file_ends_the_same_and_loses_nothing(tiny, tmp_path):
    start_beside_earlier_files(tiny, whole := tmp_path / "whole")
    for room in range(10):  # six checkpoints, and two heads of two files
        flushes = [None] * room + [OSError(errno.ENOSPC, "No space left on device")]
        with (
            patch.object(os, "fsync", side_effect=flushes),
            pytest.raises(InputError, match=r"Cannot write .*No space left"),
        ):
            start_beside_earlier_files(tiny, tmp_path / str(room))
        assert_resumes_to(whole, tmp_path / str(room), tiny)


def test_a_damaged_head_is_not_kept_as_the_best(tiny, tmp_path):
    run(tiny, tmp_path)
    cut_short(tmp_path / "head/model.safetensors")
    run(tiny, tmp_path, resume=True)
    torch.testing.assert_close(load_head(tmp_path).state_dict(), last_weights(tmp_path), **SAME)


@pytest.mark.usefixtures("rising")
@pytest.mark.parametrize("name", ["notes.md", "tuned_trees.json", "plots/loss.png"])
def test_a_better_head_sets_aside_the_one_that_has_other_files(tiny, tmp_path, name):
    run(tiny, tmp_path, max_steps=2)
    (tmp_path / "head" / name).parent.mkdir(exist_ok=True)
    (tmp_path / "head" / name).write_text("mine")
    before = contents(tmp_path / "head")
    assert run(tiny, tmp_path, resume=True, checks=3)["step"] == 6
    assert sorted(contents(tmp_path / "head.1").values()) == sorted(before.values())
    assert not (tmp_path / "head.2").exists()  # the head of step 4 was the run's alone
