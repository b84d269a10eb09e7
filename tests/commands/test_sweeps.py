import csv
import json

import pytest

from drafthead import load_head
from tests.commands.running import EVAL, TRAIN, command, succeed


def sweep_table(folder):
    return list(csv.DictReader((folder / "table.csv").read_text("utf-8-sig").splitlines()))


def test_a_sweep_goes_on_past_a_failing_point_and_ends_in_one_table(tiny_folder, tmp_path):
    points = ["-m", "tree.nodes=0,4", "lookup=true,false", "head=none", "output_dir=sweep"]
    outcome = command(tmp_path, "eval", *points, f"model.name={tiny_folder}", *EVAL)
    assert outcome.status == 1
    assert "Traceback" not in outcome.err
    rows = sweep_table(tmp_path / "sweep")
    assert [row["tree.nodes"] for row in rows] == ["0", "0", "4", "4"]
    assert ["tree.nodes" in row["error"] for row in rows] == [True, True, False, False]
    assert "head" not in rows[0]
    results = json.loads((tmp_path / "sweep/2/results.json").read_bytes())
    assert float(rows[2]["tokens_per_step"]) == pytest.approx(results["tokens_per_step"], abs=1e-3)
    assert rows[3]["tokens_per_step"] == "1.000"


def test_a_training_sweep_has_a_head_and_a_row_for_each_point(tiny_folder, tmp_path):
    points = ["-m", "drafter=medusa,eagle3", "+evals.quick='" + " ".join(EVAL) + "'"]
    succeed(tmp_path, "train", *points, f"model.name={tiny_folder}", *TRAIN, "output_dir=sweep")
    for number, row in enumerate(sweep_table(tmp_path / "sweep")):
        folder = tmp_path / "sweep" / str(number)
        assert type(load_head(folder)).__name__.lower() == row["drafter"]
        assert float(row["quick_tokens_per_step"]) >= 1
        assert (folder / "quick/results.json").exists()
    assert number == 1
