"""The notebooks run in a real kernel, with a tiny model and budget as their parameters."""

import pytest

from tests.commands.running import EVAL, TRAIN
from tests.helpers import ROOT

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")
pytest.importorskip("ipykernel")


@pytest.fixture
def execute(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # the user's own kernels and start-up files
        monkeypatch.setenv(name, str(tmp_path / name))

    def run(name, **parameters):
        """What the cells printed, and the HTML and Markdown that they drew."""
        notebook = nbformat.read(ROOT / "notebooks" / name, as_version=4)
        nbformat.validate(notebook)
        (cell,) = (c for c in notebook.cells if "parameters" in c.metadata.get("tags", ()))
        for key, value in {"MODEL": str(tiny_folder), **parameters}.items():
            assert f"{key} = " in cell.source
            cell.source += f"\n{key} = {value!r}"
        nbclient.execute(notebook, cwd=tmp_path, timeout=600)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
        shown = [item for output in outputs for item in output.get("data", {}).items()]
        drawn = [text for kind, text in shown if kind in ("text/html", "text/markdown")]
        return "".join(output.get("text", "") for output in outputs), drawn

    return run


def test_these_are_all_the_notebooks():
    assert {path.name for path in ROOT.glob("notebooks/*.ipynb")} == {
        "trees.ipynb",
        "new_drafter.ipynb",
        "loss_and_rule.ipynb",
    }


def test_looking_at_trees(execute, trained_head, tmp_path):
    trained_head.save_pretrained(tmp_path / "head")
    printed, drawn = execute("trees.ipynb", HEAD="head", PROMPT="why?", TOKENS=16)
    assert "Different answers: 1" in printed
    assert ["<svg" in html for html in drawn] == [True] * 3


def test_writing_a_drafter(execute):
    budget = {"TRAIN": [*TRAIN, "device=cpu"], "EVAL": [*EVAL, "device=cpu"]}
    printed, drawn = execute("new_drafter.ipynb", DRAFT_VOCABULARY=40, **budget)
    assert printed.count("2 of 2 answers equal to plain decoding's") == 2
    assert "Tokens per step" in drawn[-1]


def test_writing_a_loss_and_an_acceptance_rule(execute):
    budget = {"TRAIN": [*TRAIN, "device=cpu"], "EVAL": EVAL}
    *drawn, table = execute("loss_and_rule.ipynb", **budget)[1]
    assert any("why a step ended" in html for html in drawn)
    default, regression, relaxed = (row.split(" | ") for row in table.splitlines()[2:])
    assert (default[1], regression[0], relaxed[1]) == (
        "exact",
        "| regression",
        "NearlyBest (lossy)",
    )
    assert float(relaxed[2]) > float(default[2])
