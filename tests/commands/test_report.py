import json

from tests.commands.running import assert_one_sentence, command, succeed
from tests.helpers import ROOT


def test_report_compares_earlier_runs_and_names_a_file_that_is_not_one(tmp_path):
    old = ROOT / "tests/formats/results_v1.json"
    (tmp_path / "results.json").write_bytes(old.read_bytes())
    succeed(tmp_path, "report", str(old), ".", "baseline=.", "output_dir=both")
    assert f"<td>run={old}</td><td>run=.</td>" in (tmp_path / "both/report.html").read_text("utf-8")
    assert "tokens_per_step" in (tmp_path / "both/table.csv").read_text("utf-8")
    assert_one_sentence(command(tmp_path, "report", ".", "baseline=x", "output_dir=no"), "run=.")
    assert not (tmp_path / "no").exists()
    (tmp_path / "results.json").write_text(
        json.dumps(json.loads(old.read_bytes()) | {"answers": 3})
    )
    assert_one_sentence(command(tmp_path, "report", "results.json"), "results.json")
    assert_one_sentence(command(tmp_path, "report", "absent"), "absent")
