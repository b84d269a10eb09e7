"""report.html: a self-contained page, with its figures also as SVG and PDF."""

import base64
import json
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.resources import files
from pathlib import Path
from typing import Any

from drafthead.decoding.tracing.causes import CAUSES
from drafthead.eval.report.runs import (
    Run,
    Settings,
    compare_runs,
    merge_seeds,
    paired_runs,
    ranked,
    short_names,
)
from drafthead.eval.report.sweep import Curve, Point, arms_of, as_millions, has_seeds, swept
from drafthead.eval.report.terminal import heading
from drafthead.eval.results_format import DEFINITIONS
from drafthead.files import replacing, write_text

NAME = "report.html"
RECORDED = (
    "versions",
    "seed",
    "processes",
    "verifier",
    "head_parameters",
    "template_date",
    "instruction",
    "config",
)
OLD_SAMPLES = 3  # answers shown from an older results file, which has no `samples`


def write_report(
    runs: Sequence[Run],
    folder: Path,
    points: Sequence[Point] = (),
    curves: Sequence[Curve] = (),
    baseline: Sequence[str] = (),
) -> None:
    """`runs` are the evaluations of a sweep's `points`, and `curves` their training logs."""
    import jinja2

    merged, arms = merge_seeds(runs), arms_of(points)
    comparisons = [
        (ours.name, theirs.name, comparison)
        for ours, theirs in paired_runs(merged, baseline)
        if (comparison := compare_runs(ours, theirs))
    ]
    exact = [run for run in merged if run.results["verifier"]["kind"] == "exact"]
    shown = ranked(exact or merged)[0].seeds[0] if runs else None  # only those have a drawn tree
    # The name of each setting's figure
    swept_figures = {key: "by_" + re.sub(r"\W", "_", key) for key in swept(arms)}
    with replacing(folder / "figures", keep_earlier=True) as scratch:
        scratch.mkdir()
        pictures = _draw(merged, shown, arms, curves, swept_figures, scratch)
        source = files(__package__).joinpath("page.jinja").read_text("utf-8")
        page = jinja2.Template(source, autoescape=True, trim_blocks=True).render(
            runs=merged,
            records=[_record(run) for run in runs],
            keys=list(dict.fromkeys(key for run in merged for key in run.settings)),
            seeded=has_seeds(points),
            live=any(run.results["speedup"] for run in runs),
            sampled=any(run.results.get("rejection_sampling_acceptance") for run in runs),
            lossy=any(run.results["lossy"] for run in runs),
            inexact=len(exact) < len(merged),
            graded=any(run.results.get("graded_answers") for run in runs),
            causes={k: c for k, c in CAUSES.items() if any(k in r.step_ends() for r in merged)},
            failed=[point for point in points if point.error],
            trained=[arm for arm in arms if "held_out_tokens_per_step" in arm.figures],
            swept_figures=swept_figures,
            comparisons=comparisons,
            pictures=pictures,
            shown=shown,
            samples=list(_samples(shown.results)) if shown else [],
            definitions=DEFINITIONS,
            as_millions=as_millions,
        )
    write_text(folder / NAME, page, keep_earlier=True)
    print(f"The report is {folder / NAME}, and its figures are in {folder / 'figures'}")


def _record(run: Run) -> dict[str, Any]:
    recorded = {key: run.results[key] for key in RECORDED if key in run.results}
    return {
        "name": run.name,
        "results": run.results,
        "heading": heading(run.results),
        "recorded": json.dumps(recorded, indent=2, ensure_ascii=False),
    }


def _samples(results: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Answers, each piece with the tokens of its step, or 0 where no step gave it."""
    answers = results["answers"]
    uncut = [{"answer": i, "pieces": [a["text"]]} for i, a in enumerate(answers[:OLD_SAMPLES])]
    for sample in results.get("samples", uncut):
        answer = answers[sample["answer"]]
        yield answer | {"pieces": list(zip(sample["pieces"], [0, *answer["runs"]], strict=False))}


def _draw(
    runs: Sequence[Run],
    shown: Run | None,
    arms: Sequence[Point],
    curves: Sequence[Curve],
    swept_figures: Mapping[str, str],
    folder: Path,
) -> dict[str, str]:
    """Save each figure, and return it as a data URL: no script can run inside an <img>."""
    import matplotlib

    from drafthead.eval.report import figures, sweep_figures

    names = {
        key: short_names([arm.settings[key] for arm in arms if key in arm.settings])
        for key in swept_figures
    }

    def short(settings: Settings, but: str | None = None) -> Settings:
        return {k: v if k == but else names.get(k, {}).get(v, v) for k, v in settings.items()}

    runs = [replace(run, settings=short(run.settings)) for run in runs]
    if len({run.settings.get("evaluation") for run in runs}) == 1:  # it would only lengthen labels
        runs = [
            replace(run, settings={k: v for k, v in run.settings.items() if k != "evaluation"})
            for run in runs
        ]
    curves = [curve._replace(settings=short(curve.settings)) for curve in curves]
    pictures, tree = {}, shown and shown.results.get("drawn_tree")
    with matplotlib.rc_context(figures.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        drawn = {
            "training": sweep_figures.training_curves(curves),
            "tree_size": figures.tree_size(runs),
            "width_by_depth": figures.width_by_depth(runs),
            "acceptance_by_depth": figures.acceptance_by_depth(runs),
            "acceptance_by_task": figures.acceptance_by_task(runs),
            "step_ends": figures.step_ends(runs),
            "time_by_phase": figures.time_by_phase(runs),
            "tree": figures.drawn_tree(tree) if tree else None,
        }
        covered = ["tree.nodes"] * bool(drawn["tree_size"])
        covered += ["tree.width", "tree.depth"] * bool(drawn["width_by_depth"])
        for key in (key for key in swept_figures if key not in covered):
            labelled = [replace(arm, settings=short(arm.settings, but=key)) for arm in arms]
            drawn[swept_figures[key]] = sweep_figures.by_setting(labelled, key, names[key])
        for name, figure in drawn.items():
            if figure:
                figure.savefig(folder / f"{name}.pdf")
                figure.set_layout_engine("none")  # laid out once is enough
                figure.savefig(folder / f"{name}.svg")
                encoded = base64.b64encode((folder / f"{name}.svg").read_bytes()).decode()
                pictures[name] = f"data:image/svg+xml;base64,{encoded}"
    return pictures
