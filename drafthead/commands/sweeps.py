"""The end of a sweep: gathering its points, wherever they ran, into one table and one report."""

import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from drafthead.eval.loggers import LoggerSettings, make_logger
from drafthead.eval.report import sweep
from drafthead.eval.report.runs import Run
from drafthead.eval.report.sweep import Point
from drafthead.eval.results_format import NAME, read_results
from drafthead.files import read_json_object, write_json


@dataclass(frozen=True)
class Note:
    root: Path  # the point's folder is in this one
    point: Point
    logger: Mapping[str, Any] | None = None
    report: bool = False


@dataclass(frozen=True)
class Notes:
    """Hydra hands back nothing from a launcher's jobs, so each leaves a file for the sweep."""

    parent: Path
    name: str = field(default_factory=lambda: f".sweep-{uuid.uuid4().hex[:12]}")

    def leave(self, note: Note) -> None:
        path = self.parent / self.name / f"{note.point.number}.json"
        write_json(path, asdict(note) | {"root": str(note.root)})

    def take(self) -> list[Note]:
        found = map(read_json_object, (self.parent / self.name).glob("*.json"))
        notes = [
            Note(Path(n["root"]), Point(**n["point"]), n["logger"], n["report"]) for n in found
        ]
        shutil.rmtree(self.parent / self.name, ignore_errors=True)
        return sorted(notes, key=lambda note: note.point.number)


def conclude(notes: Sequence[Note]) -> list[Point]:
    if not (points := [note.point for note in notes]):
        return []
    folder, keys = notes[0].root, sweep.swept(points)
    sweep.report(points, folder)
    if found := [run for n in notes if n.report for run in evaluations(n.root, n.point, keys)]:
        from drafthead.eval.report.page import write_report

        runs = [Run(read_results(path), settings) for path, settings in found]
        write_report(runs, folder, [point for point in points if point.error])
    if settings := next((note.logger for note in notes if note.logger), None):
        with make_logger(LoggerSettings(**settings), folder) as logger:
            logger.start(uuid.uuid4().hex[:12], "sweep", {"swept": keys})
            logger.share_table("sweep", sweep.records(points))
    return points


def evaluations(
    root: Path, point: Point, keys: Sequence[str]
) -> Iterator[tuple[Path, dict[str, str]]]:
    """The point's results file, or those of the `evals` that followed its training."""
    folder = root / str(point.number)
    settings = {key: point.settings[key] for key in keys if key in point.settings}
    if "tokens_per_step" in point.figures:
        yield folder / NAME, settings
    for path in sorted(folder.glob(f"*/{NAME}")):
        if f"{path.parent.name}_tokens_per_step" in point.figures:
            yield path, settings | {"evaluation": path.parent.name}
