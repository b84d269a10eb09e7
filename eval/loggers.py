"""Logging a run's metrics: always to its folder, and on request to Weights & Biases too."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from drafthead.errors import InputError, first_line
from drafthead.files import append_line, set_aside, write_text


@dataclass(frozen=True)
class LoggerSettings:
    """See configs/logger/."""

    kind: str
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    mode: str | None = None

    def __post_init__(self) -> None:
        if self.kind not in ("local", "wandb"):
            raise InputError(f"logger.kind must be local or wandb, not {self.kind!r}.")
        if self.mode not in (None, "online", "offline"):
            raise InputError(f"logger.mode must be online or offline, not {self.mode!r}.")


class Logger:
    """Writes metrics.jsonl. Use it in a `with`, and `start` it before the rest."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.path = folder, folder / "metrics.jsonl"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        pass

    def start(self, run: str, job: str, config: Mapping[str, Any], step: int = 0) -> None:
        """Start the run with the id `run`, or resume it after `step`."""
        if job != "train":  # only training has steps, and an evaluation may share its folder
            return
        if not step:
            set_aside(self.path)
        elif self.path.exists():  # the later steps will be taken again
            lines = self.path.read_text("utf-8", "replace").splitlines()
            write_text(self.path, "".join(f"{line}\n" for line in lines if _is_up_to(step, line)))

    def log(self, record: Mapping[str, Any]) -> None:
        """The metrics at `record["step"]`: numbers, or lists of them by depth."""
        append_line(self.path, json.dumps(record))

    def log_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        """For a remote logger. The table's files are already in the folder."""

    def log_summary(self, metrics: Mapping[str, Any]) -> None:
        """For a remote logger: the final metrics of a run that has no steps."""

    def log_head(self, folder: Path) -> None:
        """For a remote logger: upload a saved head."""


def _is_up_to(step: int, line: str) -> bool:
    with suppress(ValueError, LookupError, TypeError):  # a kill may have cut the line short
        return json.loads(line)["step"] <= step
    return False


class WandbLogger(Logger):
    def __init__(self, folder: Path, settings: LoggerSettings) -> None:
        super().__init__(folder)
        self.settings = settings
        self.run: Any = None

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self.run is not None:
            self.run.finish(exit_code=int(kind is not None))

    def start(self, run: str, job: str, config: Mapping[str, Any], step: int = 0) -> None:
        import wandb

        given = {key: value for key, value in vars(self.settings).items() if key != "kind"}
        options: dict[str, Any] = {k: str(v) for k, v in given.items() if v is not None}
        with _wandb_errors():
            self.run = wandb.init(
                id=run,
                job_type=job,
                dir=self.folder,
                config=dict(config),
                resume="allow" if step else None,
                allow_val_change=True,
                **options,
            )
        # Our own axis: W&B's would drop the steps that a resumed run takes again.
        self.run.define_metric("*", step_metric="step")
        super().start(run, job, config, step)

    def log(self, record: Mapping[str, Any]) -> None:
        super().log(record)
        flat = {name: value for name, value in record.items() if not isinstance(value, list)}
        for name in record.keys() - flat.keys():
            flat |= {f"{name}/{depth}": value for depth, value in enumerate(record[name], 1)}
        self.run.log(flat)

    def log_table(self, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        import wandb

        columns: list[Any] = list(dict.fromkeys(key for row in rows for key in row))
        data = [[row.get(column) for column in columns] for row in rows]
        with _wandb_errors():
            self.run.log({name: wandb.Table(columns, data, allow_mixed_types=True)})

    def log_summary(self, metrics: Mapping[str, Any]) -> None:
        self.run.summary.update(dict(metrics))

    def log_head(self, folder: Path) -> None:
        with _wandb_errors():
            self.run.log_artifact(str(folder), name=f"head-{self.run.id}", type="model")


@contextmanager
def _wandb_errors() -> Iterator[None]:
    import wandb

    try:
        yield
    except (wandb.Error, OSError) as error:
        raise InputError(f"Weights & Biases failed: {first_line(error)}.") from error


def check_installed(settings: LoggerSettings) -> None:
    # A folder named wandb, which that library creates, would pass for a namespace package.
    if settings.kind == "wandb" and not getattr(find_spec("wandb"), "origin", None):
        raise InputError("logger=wandb needs a package that is not installed: pip install wandb.")


def make_logger(settings: LoggerSettings, folder: Path) -> Logger:
    check_installed(settings)
    return WandbLogger(folder, settings) if settings.kind == "wandb" else Logger(folder)
