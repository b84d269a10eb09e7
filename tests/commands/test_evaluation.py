"""The commands around eval: replay, report, tune and verify, and eval in several processes."""

import json

import pytest

from drafthead import load_head
from drafthead.drafters.storage.saving import save_head
from tests.commands.forking import finish, start_two
from tests.commands.running import EVAL, assert_one_sentence, command, evaluate, succeed
from tests.eval.test_verification import accept_near_misses
from tests.helpers import ROOT, run_python, write_jsonl

TUNE = ["tune.nodes=[4,8]", "tune.tokens=4", "tune.repeats=1", "data.answer_tokens=16"]
TUNE += ["data.conversations=4", "data.prompt_tokens=4"]
VERIFY = ["bench.limit=2", "max_new_tokens=16", "verify.samples=2", "output_dir=run"]
VERIFY += ["verify.sample_tokens=8"]


@pytest.fixture
def folder(trained_head, tmp_path):
    save_head(trained_head, tmp_path / "head")
    return tmp_path


def test_a_replayed_run_has_a_report_and_says_that_nothing_was_timed(folder):
    results, outcome = evaluate(folder, "head=head", "mode=replay", "temperature=1", "report=true")
    assert "nothing was timed" in outcome.out
    assert f"rejection sampling: {results['rejection_sampling_acceptance']:.2f}" in outcome.out
    assert (results["mode"], results["seed"], results["speedup"]) == ("replay", 0, None)
    assert {"drafthead", "python", "torch", "transformers"} <= results["versions"].keys()
    assert f"{results['tokens_per_step']:.2f}" in (folder / "run/report.html").read_text("utf-8")


def test_report_compares_earlier_runs_and_names_a_file_that_is_not_one(tmp_path):
    old = ROOT / "tests/formats/results_v1.json"
    (tmp_path / "results.json").write_bytes(old.read_bytes())
    succeed(tmp_path, "report", str(old), ".", "output_dir=both")
    assert "On paired prompts" in (tmp_path / "both/report.html").read_text("utf-8")
    (tmp_path / "results.json").write_text(
        json.dumps(json.loads(old.read_bytes()) | {"answers": 3})
    )
    assert_one_sentence(command(tmp_path, "report", "results.json"), "results.json")
    assert_one_sentence(command(tmp_path, "report", "absent"), "absent")


def test_tune_stores_the_trees_that_eval_then_takes_and_leaves_the_head_as_it_is(folder):
    before = {path: path.read_bytes() for path in (folder / "head").iterdir()}
    outcome = succeed(folder, "tune", "head=.", *TUNE, "tune.batch_sizes=[1,2]")
    assert outcome.out.count("  best") == 2
    assert all(path.read_bytes() == content for path, content in before.items())
    for tuned in load_head(folder).tuned:
        results, _ = evaluate(folder, "head=head", f"bench.batch_size={tuned.setting.batch_size}")
        sizes = {"kind": "best_first", "nodes": tuned.nodes, "width": tuned.width}
        assert results["tree"] == (sizes | {"depth": tuned.depth} if tuned.nodes > 1 else None)
    assert tuned.setting.batch_size == 2


def test_verify_passes_the_real_rule_and_fails_a_biased_one(folder, monkeypatch):
    assert succeed(folder, "verify", "head=head", *VERIFY).out.count("pass  ") == 3
    accept_near_misses(monkeypatch)
    outcome = command(folder, "verify", "head=head", *VERIFY)
    assert outcome.status == 1
    assert "not the base model's (greedy" in outcome.err
    assert "logit margin" in outcome.out
    files = [folder / "run" / name for name in ("verify.1.json", "verify.json")]
    assert [json.loads(path.read_bytes())["passed"] for path in files] == [True, False]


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


@pytest.mark.parametrize(("mode", "limit"), [("live", 3), ("replay", 1)])
def test_two_processes_give_the_answers_and_steps_of_one(folder, mode, limit):
    write_jsonl(folder / "q.jsonl", [{"turns": [text, "more"]} for text in ("a", "b", "c")])
    settings = ["head=head", "bench.path=q.jsonl", f"bench.limit={limit}", "bench.turns=2"]
    settings += ["temperature=0.8", f"mode={mode}"]
    both = start_two(folder, "eval", *EVAL, *settings)
    assert [finish(process) for process in both] == [0, 0], (folder / "log1.txt").read_text()
    (path,) = folder.glob("outputs/*/results.json")
    two, (one, _) = json.loads(path.read_bytes()), evaluate(folder, *settings)
    assert (two["processes"], two["prompts"]) == (2, 2 * limit)
    for key in ("place", "turn", "seed", "token_ids", "runs"):
        assert [a[key] for a in two["answers"]] == [a[key] for a in one["answers"]]
    assert "tokens" not in (folder / "log1.txt").read_text()


def test_a_sweep_through_submitit_ends_in_one_table(folder):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    points = ["-m", "hydra/launcher=submitit_local", "tree.nodes=0,8", "head=head", "device=cpu"]
    done = run_python(ROOT / "eval.py", *points, *EVAL, cwd=folder)
    assert "1 of the sweep's 2 points failed" in done.stderr
    (table,) = folder.glob("outputs/eval-*/table.md")
    results = json.loads((table.parent / "1/results.json").read_bytes())
    assert f"| 1 | 8 | {results['tokens_per_step']:.3f} |" in table.read_text()
    assert "must be a whole number" in table.read_text()
