"""`drafthead report`."""

import argparse
from pathlib import Path
from typing import Any

from drafthead.commands.common.folders import output_folder
from drafthead.commands.common.launch import exit_on_input_error
from drafthead.commands.common.sweeps import evaluations
from drafthead.errors import InputError, first_line
from drafthead.eval.report.runs import Run
from drafthead.eval.report.sweep import read_points, swept
from drafthead.eval.results_format import NAME, read_results


def main() -> None:
    parser = argparse.ArgumentParser(description="Write one report on earlier evaluations.")
    parser.add_argument(
        "runs", nargs="+", metavar="RUN", help="a results.json, its folder, or a sweep's"
    )
    parser.epilog = (
        "output_dir=DIR names the report's folder; the default is a new one in outputs/."
    )
    given = parser.parse_args().runs
    folders = [word.partition("=")[2] for word in given if word.startswith("output_dir=")]
    # A script may give device= to every command, as export takes it too.
    sources = [word for word in given if not word.startswith(("output_dir=", "device="))]
    with exit_on_input_error():
        _write(sources, folders[-1] if folders else None)


def _runs(source: str, named: bool) -> list[tuple[dict[str, Any], dict[str, str]]]:
    """The results of a run, or of a sweep's points, each with the settings that set it apart."""
    path = Path(source).expanduser()
    if "=" in source and not path.exists():
        raise InputError(
            f"{source.partition('=')[0]} is not a setting; the only one is output_dir."
        )
    if (path / NAME).exists() or not (points := read_points(path)):
        return [(read_results(path), {"run": source})]
    found = [
        (read_results(results), settings)
        for point in points
        for results, settings in evaluations(path, point, swept(points))
    ]
    if not found:
        raise InputError(f"No point of the sweep in {source} was evaluated.")
    own = {"run": source} if named else {}
    return [(results, own | settings) for results, settings in found]


def _write(sources: list[str], output_dir: str | None) -> None:
    from drafthead.eval.report.page import write_report

    if not sources:
        raise InputError("Name at least one results.json, or its folder.")
    runs = [Run(*found) for source in sources for found in _runs(source, len(sources) > 1)]
    try:
        with output_folder({"output_dir": output_dir}, "report") as folder:
            write_report(runs, folder)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:  # a hand-edited file
        raise InputError(
            f"The results in {', '.join(sources)} are not as eval writes them "
            f"({type(error).__name__}: {first_line(error)})."
        ) from error
