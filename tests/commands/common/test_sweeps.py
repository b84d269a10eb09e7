import csv
import json
from collections import Counter
from dataclasses import asdict

import pytest

from drafthead import load_head, loading
from drafthead.eval import evaluator
from drafthead.eval.live import diagnostics
from drafthead.eval.report.sweep import Point
from tests.commands.running import EVAL, TRAIN, assert_one_sentence, command, succeed
from tests.eval.test_loggers import as_dict, of_kind, offline, records  # noqa: F401
from tests.helpers import ROOT, run_python


def test_a_sweep_through_submitit_ends_in_one_table(folder):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    points = ["-m", "hydra/launcher=submitit_local", "tree.nodes=0,8", "head=head", "device=cpu"]
    done = run_python(ROOT / "eval.py", *points, *EVAL, cwd=folder)
    assert "1 of the sweep's 2 points failed" in done.stderr
    (table,) = folder.glob("outputs/eval-*/table.md")
    results = json.loads((table.parent / "1/results.json").read_bytes())
    assert f"| 1 | 8 | {results['tokens_per_step']:.3f}" in table.read_text()
    assert "must be a whole number" in table.read_text()


def sweep_table(folder):
    return list(csv.DictReader((folder / "table.csv").read_text("utf-8-sig").splitlines()))


def test_a_sweep_goes_on_past_a_failing_point_and_ends_in_one_table(tiny_folder, tmp_path):
    points = ["-m", "tree.nodes=0,4", "lookup=true,false", "head=none", "output_dir=sweep"]
    outcome = command(tmp_path, "eval", *points, f"model.name={tiny_folder}", *EVAL, "report=true")
    assert outcome.status == 1
    assert "Traceback" not in outcome.err
    rows = sweep_table(tmp_path / "sweep")
    assert [row["tree.nodes"] for row in rows] == ["0", "0", "4", "4"]
    assert ["tree.nodes" in row["error"] for row in rows] == [True, True, False, False]
    assert "head" not in rows[0]
    results = json.loads((tmp_path / "sweep/2/results.json").read_bytes())
    assert float(rows[2]["tokens_per_step"]) == pytest.approx(results["tokens_per_step"], abs=1e-3)
    assert rows[3]["tokens_per_step"] == "1.000"
    last = json.loads((tmp_path / "sweep/3/results.json").read_bytes())
    assert (results["baseline_shared"], last["baseline_shared"]) == (False, True)
    assert last["plain_tokens_per_second"] == results["plain_tokens_per_second"]
    (report,) = tmp_path.rglob("report.html")
    assert "Point 1 failed" in report.read_text("utf-8")
    assert not list(tmp_path.glob("outputs/.sweep-*"))

    succeed(tmp_path, "report", "sweep", "output_dir=again")
    page = (tmp_path / "again/report.html").read_text("utf-8")
    assert page.count("The settings of tree.nodes=4 lookup=") == 2
    assert_one_sentence(command(tmp_path, "report", "sweep", "outdir=x"), "output_dir")
    (tmp_path / "sweep/sweep.json").write_text(
        json.dumps({"format_version": 1, "points": [asdict(Point(0, {}, error="No."))]})
    )
    assert_one_sentence(command(tmp_path, "report", "sweep"), "No point", "was evaluated")
    for damage in ('{"format_version": 2}', '{"format_version": 1, "points": [3]}'):
        (tmp_path / "sweep/sweep.json").write_text(damage)
        assert_one_sentence(command(tmp_path, "report", "sweep"), "sweep.json")


def test_a_training_sweep_has_a_head_and_a_row_for_each_point(tiny_folder, tmp_path):
    points = ["-m", "drafter=medusa,eagle3", "+evals.quick='" + " ".join(EVAL) + "'"]
    succeed(tmp_path, "train", *points, f"model.name={tiny_folder}", *TRAIN, "output_dir=sweep")
    for number, row in enumerate(sweep_table(tmp_path / "sweep")):
        folder = tmp_path / "sweep" / str(number)
        assert type(load_head(folder)).__name__.lower() == row["drafter"]
        assert float(row["quick_tokens_per_step"]) >= 1
        assert (folder / "quick/results.json").exists()
    assert number == 1
    assert "drafter=eagle3 evaluation=quick" in (tmp_path / "sweep/report.html").read_text("utf-8")
    assert int(row["head_parameters"]) == load_head(folder).count_parameters()
    assert float(row["quick_tokens_per_step_low"]) <= float(row["quick_tokens_per_step_high"])


def test_a_training_sweep_over_seeds_has_curves_and_means_without_evals(tiny_folder, tmp_path):
    points = ["-m", "seed=0,1", f"model.name={tiny_folder}", *TRAIN, "train.checks=1"]
    succeed(tmp_path, "train", *points, "output_dir=sweep")
    rates = [float(row["held_out_tokens_per_step"]) for row in sweep_table(tmp_path / "sweep")]
    (row,) = csv.DictReader((tmp_path / "sweep/summary.csv").read_text("utf-8-sig").splitlines())
    assert float(row["held_out_tokens_per_step"]) == pytest.approx(sum(rates) / 2, abs=1e-3)
    assert "Training curves" in (tmp_path / "sweep/report.html").read_text("utf-8")


def test_wandb_gets_each_points_figures_and_the_sweeps_table(tiny_folder, tmp_path, offline):  # noqa: F811
    points = ["-m", "tree.nodes=4,8", "head=none", "lookup=true", "mode=replay", "logger=wandb"]
    succeed(tmp_path, "eval", *points, f"model.name={tiny_folder}", *EVAL, "output_dir=sweep")
    results = json.loads((tmp_path / "sweep/1/results.json").read_bytes())
    (path,) = tmp_path.glob("sweep/1/wandb/offline-*/*.wandb")
    sent = as_dict(item for found in of_kind(records(path), "summary") for item in found.update)
    assert sent["tokens_per_step"] == results["tokens_per_step"]

    (path,) = tmp_path.glob("sweep/wandb/offline-*/*.wandb")
    (logged,) = of_kind(records(path), "history")
    table = json.loads((path.parent / "files" / as_dict(logged.item)["sweep.path"]).read_bytes())
    assert table["columns"][:3] == ["point", "tree.nodes", "tokens_per_step"]
    interval = results["intervals"]["tokens_per_step"]
    assert table["data"][1] == [1, 8, results["tokens_per_step"], *interval, 2, 0]


def test_a_replayed_sweep_repeats_nothing_that_no_tree_changes(trained_head, tmp_path, monkeypatch):
    trained_head.save_pretrained(tmp_path / "head")
    watched = [(loading, "load_head"), (type(trained_head), "freeze"), (evaluator, "Transcript")]
    watched += [(diagnostics, "rejection_sampling_acceptance"), (diagnostics, "chains")]
    calls = Counter()

    def counting(name, function):
        return lambda *args, **kwargs: (calls.update([name]), function(*args, **kwargs))[1]

    for owner, name in watched:
        monkeypatch.setattr(owner, name, counting(name, getattr(owner, name)))
    points = ["-m", "tree.nodes=4,8", "temperature=0,0.8", "head=head", *EVAL]
    succeed(tmp_path, "eval", *points, "mode=replay", "output_dir=replay")
    assert [calls[name] for _, name in watched] == [1, 1, 2, 2, 2]  # once for each text

    succeed(tmp_path, "eval", *points, "output_dir=live")
    for number in range(4):
        live, replayed = (
            json.loads((tmp_path / f"{mode}/{number}/results.json").read_bytes())
            for mode in ("live", "replay")
        )
        for key in ("steps", "drawn_tree", "rejection_sampling_acceptance", "head_parameters"):
            assert replayed[key] == live[key]
    assert live["head_parameters"] == sum(p.numel() for p in trained_head.parameters())
