"""report.html: a self-contained page, with its figures also as SVG and PDF."""

import base64
import json
import warnings
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from drafthead.eval.report.intervals import compare, intervals
from drafthead.eval.report.runs import Run, paired_runs, ranked
from drafthead.eval.report.sweep import Point
from drafthead.eval.report.terminal import heading
from drafthead.eval.results_format import DEFINITIONS
from drafthead.files import replacing, write_text

NAME = "report.html"
RECORDED = (
    "versions",
    "seed",
    "processes",
    "head_parameters",
    "template_date",
    "instruction",
    "config",
)
OLD_SAMPLES = 3  # answers shown from an older results file, which has no `samples`


def write_report(runs: Sequence[Run], folder: Path, failed: Sequence[Point] = ()) -> None:
    import jinja2

    shown = ranked(runs)[0]
    with replacing(folder / "figures", keep_earlier=True) as scratch:
        scratch.mkdir()
        pictures = _draw(runs, shown, scratch)
        source = files(__package__).joinpath("page.jinja").read_text("utf-8")
        page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
            runs=[_row(run) for run in runs],
            keys=list(dict.fromkeys(key for run in runs for key in run.settings)),
            live=any(run.results["speedup"] for run in runs),
            sampled=any(run.results.get("rejection_sampling_acceptance") for run in runs),
            failed=failed,
            comparisons=[
                (ours.name, theirs.name, comparison)
                for ours, theirs in paired_runs(runs)
                if (comparison := compare(ours.results["answers"], theirs.results["answers"]))
            ],
            pictures=pictures,
            shown=shown,
            samples=list(_samples(shown.results)),
            definitions=DEFINITIONS,
        )
    write_text(folder / NAME, page, keep_earlier=True)
    print(f"The report is {folder / NAME}, and its figures are in {folder / 'figures'}")


def _row(run: Run) -> dict[str, Any]:
    results = run.results
    recorded = {key: results[key] for key in RECORDED if key in results}
    return {
        "name": run.name,
        "settings": run.settings,
        "results": results,
        "heading": heading(results),
        "intervals": intervals(results["answers"], results["batch_size"]),
        "recorded": json.dumps(recorded, indent=2, ensure_ascii=False),
    }


def _samples(results: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Answers, each piece with the tokens of its step, or 0 where no step gave it."""
    answers = results["answers"]
    uncut = [{"answer": i, "pieces": [a["text"]]} for i, a in enumerate(answers[:OLD_SAMPLES])]
    for sample in results.get("samples", uncut):
        answer = answers[sample["answer"]]
        yield answer | {"pieces": list(zip(sample["pieces"], [0, *answer["runs"]], strict=False))}


def _draw(runs: Sequence[Run], shown: Run, folder: Path) -> dict[str, str]:
    """Save each figure, and return it as a data URL: no script can run inside an <img>."""
    import matplotlib

    from drafthead.eval.report import figures

    pictures, tree = {}, shown.results.get("drawn_tree")
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        drawn = {
            "tree_size": figures.tree_size(runs),
            "width_by_depth": figures.width_by_depth(runs),
            "acceptance_by_depth": figures.acceptance_by_depth(runs),
            "acceptance_by_task": figures.acceptance_by_task(runs),
            "time_by_phase": figures.time_by_phase(runs),
            "tree": tree and figures.drawn_tree(tree),
        }
        for name, figure in drawn.items():
            if figure:
                figure.savefig(folder / f"{name}.pdf")
                figure.set_layout_engine("none")  # laid out once is enough
                figure.savefig(folder / f"{name}.svg")
                encoded = base64.b64encode((folder / f"{name}.svg").read_bytes()).decode()
                pictures[name] = f"data:image/svg+xml;base64,{encoded}"
    return pictures
