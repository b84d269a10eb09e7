"""`drafthead report`."""

import argparse
import sys
from pathlib import Path

from drafthead.commands.common import new_folder
from drafthead.errors import InputError, first_line
from drafthead.eval.definitions import read_results


def main() -> None:
    parser = argparse.ArgumentParser(description="Write one report on earlier evaluations.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a results.json, or its folder")
    parser.epilog = (
        "output_dir=DIR names the report's folder; the default is a new one in outputs/."
    )
    given = parser.parse_args().runs
    folders = [word.partition("=")[2] for word in given if word.startswith("output_dir=")]
    # A script may give device= to every command, as export takes it too.
    sources = [word for word in given if not word.startswith(("output_dir=", "device="))]
    try:
        _write(sources, Path(folders[-1]).expanduser() if folders else new_folder("report"))
    except InputError as error:
        sys.exit(f"Error: {error}")


def _write(sources: list[str], folder: Path) -> None:
    from drafthead.eval.report import Run, write_report

    if not sources:
        raise InputError("Name at least one results.json, or its folder.")
    runs = [Run(read_results(Path(source).expanduser()), {"run": source}) for source in sources]
    try:
        write_report(runs, folder)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"The results in {', '.join(sources)} are not as eval writes them "
            f"({type(error).__name__}: {first_line(error)})."
        ) from error
