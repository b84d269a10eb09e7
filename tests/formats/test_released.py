import json
import re
import shutil
from dataclasses import asdict
from importlib import import_module

import pytest
import torch
from safetensors.torch import load, load_file, save_file

from drafthead import Decoder, InputError, load_head
from drafthead.data.corpus import Corpus
from drafthead.data.distill.journal import Journal
from drafthead.decoding.batch import Request
from drafthead.drafters.storage.loading import built_in_kinds
from drafthead.drafters.storage.tuned_trees import NAME, read_tuned
from drafthead.eval.report.sweep import POINTS, read_points
from drafthead.eval.results_format import read_results
from drafthead.training.checkpoints import GROUPS, Checkpoint
from tests.commands.running import succeed
from tests.formats.released import (
    BLOCK_LOGITS,
    FOLDER,
    HEADS,
    LOGITS,
    RECORDED,
    TOKENS,
    base,
    block_logits_of,
    copy_of,
    logits_of,
)
from tests.helpers import DEVICE, ROOT, random_head
from tests.training.runs import last_checkpoint, run

# The module that has each format's version, and its row in docs/formats.md.
FORMATS = {
    "head": ("drafters.storage.loading", "Head"),
    "tuned_trees": ("drafters.storage.tuned_trees", "Tuned trees"),
    "checkpoint": ("training.checkpoints", "Checkpoint"),
    "token_cache": ("data.corpus", "Token cache"),
    "journal": ("data.distill.journal", "Journal"),
    "results": ("eval.results_format", "Results"),
    "sweep": ("eval.report.sweep", "Sweep"),
}
NEVER_READ = {"bench": ("commands.bench", "Timings"), "verify": ("commands.verify", "Verdict")}


def newest(name):
    return import_module(f"drafthead.{(FORMATS | NEVER_READ)[name][0]}").FORMAT_VERSION


def files_of(name):
    return sorted(path.name for path in FOLDER.glob(f"{name}_v*"))


@pytest.mark.parametrize("name", FORMATS)
def test_every_version_of_a_format_has_a_file_here(name):
    versions = {int(re.search(r"_v(\d+)", file)[1]) for file in files_of(name)}
    assert versions == set(range(1, newest(name) + 1))


def test_every_built_in_kind_has_a_head_here():
    assert {f"head_v{newest('head')}/{kind}" for kind in built_in_kinds()} <= {
        *HEADS,
        *BLOCK_LOGITS,
    }


def test_the_manual_has_each_formats_version():
    text = (ROOT / "docs/formats.md").read_text()
    for name, (_, row) in (FORMATS | NEVER_READ).items():
        assert re.search(rf"^\| {row} \|[^|]+\| {newest(name)} \|", text, re.M), name


@pytest.mark.parametrize("name", HEADS)
def test_a_head_gives_its_recorded_logits_and_decodes(name):
    head = load_head(FOLDER / name)
    decoder = Decoder(base(), head, {"nodes": 6})
    close = {"atol": 1e-4, "rtol": 1e-4}  # another CPU may add in another order
    torch.testing.assert_close(logits_of(head), LOGITS[name], **close)
    frozen = logits_of(decoder.head)
    if (bias := decoder.head.frozen_bias) is not None:
        frozen[..., head.token_ids] += bias
    torch.testing.assert_close(frozen.log_softmax(-1), LOGITS[name].log_softmax(-1), **close)
    ours, plain = (d.generate([TOKENS], max_new_tokens=6)[0] for d in (decoder, Decoder(base())))
    assert ours.token_ids == plain.token_ids


@pytest.mark.parametrize("name", sorted(BLOCK_LOGITS))
def test_a_block_drafter_gives_its_recorded_logits(name):
    logits = block_logits_of(load_head(FOLDER / name))
    torch.testing.assert_close(logits, BLOCK_LOGITS[name], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", [n for n in (*HEADS, *BLOCK_LOGITS) if n.startswith("head_v")])
def test_all_that_a_heads_files_hold_is_saved_again(name, tmp_path):
    load_head(FOLDER / name).save_pretrained(tmp_path)
    then, now = (json.loads((f / "config.json").read_bytes()) for f in (FOLDER / name, tmp_path))
    for key in ("options", "base"):  # which may have gained keys
        assert now[key] == now[key] | then[key]
    assert all(now[key] == then[key] for key in ("kind", "calibration", "training"))
    then, now = (load_file(folder / "model.safetensors") for folder in (FOLDER / name, tmp_path))
    torch.testing.assert_close(now, then, atol=0, rtol=0, check_dtype=False)


@pytest.mark.parametrize("name", files_of("tuned_trees"))
def test_tuned_trees_are_read_whole(name, tmp_path):
    shutil.copy(FOLDER / name, copy_of("head_v1/redrafter", tmp_path) / NAME)
    stored = json.loads((FOLDER / name).read_bytes())["trees"]
    for tree in stored:
        tree["setting"] = {"quant": "any", "invariant": "any"} | tree["setting"]
    assert [asdict(tuned) for tuned in load_head(tmp_path).tuned] == stored


@pytest.mark.parametrize("name", files_of("checkpoint"))
def test_a_checkpoint_is_read_whole_and_resumes(name, tmp_path):
    shutil.copytree(FOLDER / name, tmp_path / "checkpoints")
    before = last_checkpoint(tmp_path)
    assert {"position": asdict(before.state), "settings": before.settings} == RECORDED[name]
    read = {f"{group}/{key}": t for group in GROUPS for key, t in getattr(before, group).items()}
    stored = {k: t for k, t in load_file(FOLDER / name / "step-3.safetensors").items() if "/" in k}
    torch.testing.assert_close(read, stored, atol=0, rtol=0)

    head = random_head(base(DEVICE), "medusa", heads=1, draft_vocab_size=8)
    run(base(DEVICE), tmp_path, head, True, optimizer="muon", lr=1e-4)
    after = last_checkpoint(tmp_path)
    assert (after.state.run, after.state.step) == (before.state.run, 6)
    assert after.optimizer.keys() == before.optimizer.keys()
    assert after.optimizer["lm_heads.0.weight/step"] == 6
    torch.testing.assert_close(after.head, before.head, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", files_of("token_cache"))
def test_a_token_cache_is_read_whole(name):
    corpus = Corpus.load(FOLDER / name)
    examples = [list(corpus.example(index)) for index in range(len(corpus))]
    assert {"sampled": corpus.sampled, "examples": examples} == RECORDED[name]


def test_a_journal_gives_its_texts_for_their_own_requests_only():
    journal = Journal(FOLDER / "journal_v1")
    assert journal.find(Request([1, 9, 4], 3, 7), 0.0) == [30, 17, 2]
    assert journal.find(Request([1, 5], 2, 2**61), 0.9) == [6, 41]
    assert journal.find(Request([1, 9, 4], 3, 8), 0.0) is None


@pytest.mark.parametrize("name", files_of("sweep"))
def test_a_sweep_is_read_whole(name, tmp_path):
    shutil.copy(FOLDER / name, tmp_path / POINTS)
    stored = json.loads((FOLDER / name).read_bytes())["points"]
    assert list(map(asdict, read_points(tmp_path))) == [{"subdir": None} | each for each in stored]


def test_results_are_read_whole_and_go_into_one_report(tmp_path):
    pytest.importorskip("matplotlib")
    paths = [FOLDER / name for name in files_of("results")]
    succeed(tmp_path, "report", *map(str, paths), "output_dir=all")
    page = (tmp_path / "all/report.html").read_text("utf-8")
    for path in paths:
        stored, read = json.loads(path.read_bytes()), read_results(path)
        assert read == read | stored
        assert f"{stored['tokens_per_step']:.2f}" in page


@pytest.mark.parametrize(
    ("name", "source", "target", "read"),
    [
        ("head", "head_v1/medusa/config.json", "config.json", lambda path: load_head(path.parent)),
        ("tuned_trees", "tuned_trees_v1.json", NAME, lambda path: read_tuned(path.parent)),
        ("checkpoint", "checkpoint_v1/step-3.safetensors", "step.safetensors", Checkpoint.load),
        ("token_cache", "token_cache_v1.safetensors", "tokens.safetensors", Corpus.load),
        ("results", "results_v1.json", "results.json", read_results),
        ("sweep", "sweep_v1.json", POINTS, lambda path: read_points(path.parent)),
    ],
)
def test_a_newer_version_is_refused_by_name(name, source, target, read, tmp_path):
    content, path, version = (FOLDER / source).read_bytes(), tmp_path / target, newest(name) + 1
    if path.suffix == ".json":
        path.write_text(json.dumps(json.loads(content) | {"format_version": version}))
    else:
        save_file(load(content) | {"format_version": torch.tensor(version)}, path)
    with pytest.raises(InputError, match=f"{target} has the format version {version},.*upgrade"):
        read(path)
