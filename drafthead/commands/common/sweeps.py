"""Running a sweep's points, and gathering them into one table and one report."""

import shutil
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import DictConfig, OmegaConf

from drafthead.commands.common.config import Config, Metrics, resolved
from drafthead.commands.common.folders import OUTPUTS, hydra_folder, hydra_path, new_folder
from drafthead.commands.common.override_errors import explain_deleted_keys
from drafthead.errors import InputError, first_line
from drafthead.eval.loggers import LoggerSettings, make_logger
from drafthead.eval.report.runs import Run
from drafthead.eval.report.sweep import (
    Curve,
    Point,
    read_curves,
    records,
    swept,
    write_points,
    write_tables,
)
from drafthead.eval.report.terminal import printable
from drafthead.eval.results_format import NAME, read_results
from drafthead.files import locked, read_json_object, write_json


@dataclass(frozen=True)
class Outcome:
    root: str  # the sweep's folder, which holds the point's
    point: Point
    logger: Mapping[str, Any] | None = None
    report: bool = False


class Sweep:
    """Hydra returns nothing from a launcher's jobs, so each point writes its outcome to a file."""

    def __init__(self, command: str) -> None:
        self.command = command
        self.outcomes = OUTPUTS.resolve() / f".sweep-{uuid.uuid4().hex[:12]}"
        self.default_root: Path | None = None
        self.locks, self.locked_roots = ExitStack(), set[Path]()

    def reserve_folder(self) -> Path:
        """The folder of a sweep that names none. Call it before points go to other machines."""
        self.default_root = self.default_root or new_folder(self.command)
        return self.default_root

    def run_point(self, job: Callable[[Config], Metrics], composed: DictConfig) -> None:
        """A point that fails is reported, and the sweep goes on."""
        hydra = HydraConfig.get()
        given = OmegaConf.select(composed, "output_dir", throw_on_resolution_failure=False)
        given = hydra_folder() if given is None else given
        root = self.reserve_folder() if given is None else Path(str(given)).expanduser()
        # Other launchers run points in parallel processes, and each locks only its own folder.
        if hydra.runtime.choices["hydra/launcher"] == "basic" and root not in self.locked_roots:
            self.locks.enter_context(locked(root, f"{self.command}-sweep"))
            self.locked_roots.add(root)

        print(printable(f"\nPoint {hydra.job.num}: {' '.join(hydra.overrides.task)}"))
        overrides = OverridesParser.create().parse_overrides(list(hydra.overrides.task))
        settings = {override.key_or_group: str(override.value()) for override in overrides}
        point = Point(hydra.job.num, settings, subdir=hydra_path("sweep.subdir"))
        outcome = Outcome(str(root), replace(point, error="It did not finish."))
        self._write(outcome)
        try:
            with explain_deleted_keys():
                config = resolved(composed)
                if self.command != "export" or hydra_folder():  # it has a folder for each format
                    config["output_dir"] = str(point.folder(root))
                point = replace(point, figures=job(config))
            outcome = replace(
                outcome, logger=config.get("logger"), report=config.get("report", True)
            )
        except InputError as error:
            print(printable(f"Error: {error}"), file=sys.stderr)
            point = replace(point, error=str(error))
        except Exception as error:  # such as a bug in a user's drafter, so show its traceback
            traceback.print_exc()
            point = replace(point, error=f"{type(error).__name__}: {first_line(error)}")
        self._write(replace(outcome, point=point))

    def _write(self, outcome: Outcome) -> None:
        write_json(self.outcomes / f"{outcome.point.number}.json", asdict(outcome))

    def finish(self) -> list[Point]:
        """Write the table and the report of the points that ran, and release the locks."""
        stored: list[Any] = [read_json_object(path) for path in self.outcomes.glob("*.json")]
        outcomes = [Outcome(**record | {"point": Point(**record["point"])}) for record in stored]
        outcomes.sort(key=lambda outcome: outcome.point.number)
        shutil.rmtree(self.outcomes, ignore_errors=True)
        with self.locks:
            if outcomes:
                _summarize(outcomes)
        if self.default_root is not None:
            with suppress(OSError):
                self.default_root.rmdir()  # only if it went unused
        return [outcome.point for outcome in outcomes]


def _summarize(outcomes: Sequence[Outcome]) -> None:
    points, folder = [outcome.point for outcome in outcomes], Path(outcomes[0].root)
    keys = swept(points)
    write_points(points, folder)
    write_tables(points, folder)
    reported = [(Path(each.root), each.point) for each in outcomes if each.report]
    runs = [run for root, point in reported for run in evaluations(root, point, keys)]
    curves = [curve for root, point in reported for curve in trainings(root, point, keys)]
    if runs or curves:
        from drafthead.eval.report.page import write_report

        write_report(runs, folder, points, curves)
    if settings := next((outcome.logger for outcome in outcomes if outcome.logger), None):
        with make_logger(LoggerSettings(**settings), folder) as logger:
            logger.start(uuid.uuid4().hex[:12], "sweep", {"swept": keys})
            logger.log_table("sweep", records(points))


def evaluations(root: Path, point: Point, keys: Sequence[str]) -> Iterator[Run]:
    """The point's results, or those of the `evals` that followed its training."""
    folder, settings = point.folder(root), _swept_settings(point, keys)
    if "tokens_per_step" in point.figures:
        yield Run(read_results(folder / NAME), settings)
    for path in sorted(folder.glob(f"*/{NAME}")):
        if f"{path.parent.name}_tokens_per_step" in point.figures:
            yield Run(read_results(path), settings | {"evaluation": path.parent.name})


def trainings(root: Path, point: Point, keys: Sequence[str]) -> list[Curve]:
    """The point's training curve, if it has one."""
    is_trained = "held_out_tokens_per_step" in point.figures
    return read_curves(point.folder(root), _swept_settings(point, keys)) if is_trained else []


def _swept_settings(point: Point, keys: Sequence[str]) -> dict[str, str]:
    return {key: point.settings[key] for key in keys if key in point.settings}
