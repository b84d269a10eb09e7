import json
import struct
import sys

import pytest

from tests.commands.running import EVAL, assert_one_sentence, command, train
from tests.training.runs import killed_after, logged_metrics

BLOCK, HEADER = 32768, 7


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for kind in ("CACHE", "CONFIG", "DATA", "ARTIFACT"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path / kind))
    wandb = pytest.importorskip("wandb")
    yield
    wandb.teardown()


def records(path):
    """What `wandb sync` would upload: protobuf records, in the blocks of a LevelDB log."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pending = path.read_bytes(), HEADER, b""
    while at + HEADER <= len(content):
        if (left := -at % BLOCK) and left < HEADER:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pending += content[at + HEADER : at + HEADER + length]
        at += HEADER + length
        if kind in (1, 4):  # a whole record, or its last piece
            yield Record.FromString(pending)
            pending = b""


def of_kind(found, kind):
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def as_dict(items):
    return {i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in items}


def test_wandb_gets_the_config_figures_head_and_table_of_one_run_across_a_kill(
    tiny_folder, tmp_path, offline
):
    arguments = ["logger=wandb", "logger.mode=offline", "logger.name=7"]
    arguments += ["train.checkpoint_seconds=0", "+evals.quick='" + " ".join(EVAL) + "'"]
    with killed_after(3):
        train(tmp_path, tiny_folder, *arguments)
    (path,) = tmp_path.glob("run/wandb/offline-*/*.wandb")
    before = list(records(path))
    path.unlink()
    train(tmp_path, tiny_folder, *arguments, "resume=true")
    (path,) = tmp_path.glob("run/wandb/offline-*/*.wandb")
    after = list(records(path))

    first, second = (of_kind(found, "run")[0] for found in (before, after))
    assert first.run_id == second.run_id
    assert (second.project, second.display_name, second.job_type) == ("drafthead", "7", "train")
    assert as_dict(second.config.update)["train"]["max_steps"] == 4
    assert [of_kind(found, "exit")[0].exit_code for found in (before, after)] == [1, 0]

    *history, table = (as_dict(row.item) for row in of_kind(before + after, "history"))
    assert [row["step"] for row in history] == [2, 4]
    for sent, local in zip(history, logged_metrics(tmp_path / "run"), strict=True):
        assert (sent["loss"], sent["tokens_per_step"]) == (local["loss"], local["tokens_per_step"])
        assert [sent[f"loss_by_depth/{d}"] for d in (1, 2, 3)] == local["loss_by_depth"]
        assert sent["acceptance_by_depth/1"] == local["acceptance_by_depth"][0]

    (head,) = (artifact for artifact in of_kind(after, "artifact") if artifact.type == "model")
    assert {entry.path for entry in head.manifest.contents} == {"config.json", "model.safetensors"}
    shared = json.loads((path.parent / "files" / table["evals.path"]).read_bytes())
    row = dict(zip(shared["columns"], *shared["data"], strict=True))
    results = json.loads((tmp_path / "run/quick/results.json").read_bytes())
    assert (row["evaluation"], row["speedup"]) == ("quick", results["speedup"])


def test_without_wandb_the_default_works_and_its_logger_says_what_to_install(
    tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "wandb", None)
    train(tmp_path, tiny_folder)
    assert [record["step"] for record in logged_metrics(tmp_path / "run")] == [2, 4]
    assert_one_sentence(command(tmp_path, "train", "logger=wandb"), "pip install wandb")


def test_a_setting_that_wandb_refuses_gets_a_sentence(tiny_folder, tmp_path, offline):
    with pytest.raises(AssertionError, match=r"Error: Weights & Biases failed: .*a/b"):
        train(tmp_path, tiny_folder, "logger=wandb", "logger.project=a/b")
