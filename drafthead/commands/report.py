"""`drafthead report`."""

import argparse
from dataclasses import replace
from pathlib import Path

from drafthead.commands.common.folders import output_folder
from drafthead.commands.common.launch import exit_on_input_error
from drafthead.commands.common.sweeps import evaluations, trainings
from drafthead.errors import InputError, first_line
from drafthead.eval.report.runs import Run, merge_seeds, paired_runs
from drafthead.eval.report.sweep import (
    Curve,
    Point,
    figures_of,
    read_points,
    swept,
    under_name,
    write_tables,
)
from drafthead.eval.results_format import NAME, read_results


def main() -> None:
    parser = argparse.ArgumentParser(description="Write one report on earlier runs.")
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a results.json, its folder, or a sweep's"
    )
    parser.epilog = (
        "output_dir=DIR names the report's folder; the default is a new one in outputs/. "
        "baseline=RUN or baseline=KEY=VALUE chooses what the others are compared with."
    )
    given = parser.parse_args().runs
    folders, baseline = (
        [word.removeprefix(key) for word in given if word.startswith(key)]
        for key in ("output_dir=", "baseline=")
    )
    # A script may give device= to every command, as export takes it too.
    sources = [w for w in given if not w.startswith(("output_dir=", "baseline=", "device="))]
    with exit_on_input_error():
        if not sources:
            raise InputError("Name at least one results.json, or its folder.")
        try:
            _write(sources, folders[-1] if folders else None, baseline)
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError) as error:  # a hand-edited file
            raise InputError(
                f"The results in {', '.join(sources)} are not as eval writes them "
                f"({type(error).__name__}: {first_line(error)})."
            ) from error


def _read(source: str, named: bool) -> tuple[list[Point], list[Run], list[Curve]]:
    """A sweep, or a run as a sweep of one point. If `named`, the source is one of its settings."""
    path, own = Path(source).expanduser(), {"run": source}
    if "=" in source and not path.exists():
        raise InputError(
            f"{source.partition('=')[0]} is not a setting; the two are output_dir and baseline."
        )
    if (path / NAME).exists() or not (points := read_points(path)):
        results = read_results(path)
        return [Point(0, own, figures_of(results))], [Run(results, own)], []
    keys = ["run"] * named + swept(points)
    runs = []
    for index, point in enumerate(points):
        settings = {key: value for key, value in {**own, **point.settings}.items() if key in keys}
        point, figures = replace(point, settings=settings), dict(point.figures)
        for run in evaluations(path, point, keys):  # an older sweep's own figures lack intervals
            figures |= under_name(run.settings.get("evaluation"), figures_of(run.results))
            runs.append(run)
        points[index] = replace(point, figures=figures)
    curves = [curve for point in points for curve in trainings(path, point, keys)]
    if not (runs or curves):
        raise InputError(f"No point of the sweep in {source} was evaluated.")
    return points, runs, curves


def _write(sources: list[str], output_dir: str | None, baseline: list[str]) -> None:
    from drafthead.eval.report.page import write_report

    found = [_read(source, len(sources) > 1) for source in sources]
    points, runs, curves = (
        [item for part in parts for item in part] for parts in zip(*found, strict=True)
    )
    paired_runs(merge_seeds(runs), baseline)  # a wrong one is refused before anything is written
    with output_folder({"output_dir": output_dir}, "report") as folder:
        write_tables(points, folder)
        write_report(runs, folder, points, curves, baseline)
