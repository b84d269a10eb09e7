"""Running a command's job under Hydra, and reporting a user's mistake without a traceback."""

import argparse
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import hydra
from omegaconf import DictConfig

from drafthead.commands.common.config import Config, Metrics, for_hydra, resolved
from drafthead.commands.common.folders import in_sweep
from drafthead.commands.common.override_errors import HYDRA_ERRORS, explain, explain_deleted_keys
from drafthead.commands.common.sweeps import Sweep
from drafthead.errors import InputError
from drafthead.eval.report.terminal import printable
from drafthead.memory import oom_as_input_error

FULL_ERROR = "HYDRA_FULL_ERROR"  # without it, Hydra prints its error and exits


def run(command: str, job: Callable[[Config], Metrics], config_name: str | None = None) -> None:
    """Run `job` on configs/COMMAND.yaml with the command line's overrides, or on a sweep's."""
    job, sweep = oom_as_input_error(job, command), Sweep(command)
    sweeping = bool({"-m", "--multirun"} & set(sys.argv))
    sys.argv[1:] = [for_hydra(argument, sweeping) for argument in sys.argv[1:]]

    def task(config: DictConfig) -> None:  # which a launcher may send to another machine
        _set_up()
        with exit_on_input_error():  # inside Hydra, which would print a traceback
            if in_sweep():
                sweep.run_point(job, config)
            else:
                with explain_deleted_keys():
                    job(resolved(config))

    _set_up()
    with exit_on_input_error():
        if sweeping:
            if int(os.environ.get("WORLD_SIZE") or 1) > 1:
                raise InputError("A sweep runs in one process, so launch each point by itself.")
            sweep.reserve_folder()
        try:
            _run_hydra(config_name or command, task)
        finally:  # an interrupted sweep still gets the table of its finished points
            points = sweep.finish()
        if failed := sum(point.error is not None for point in points):
            raise InputError(f"{failed} of the sweep's {len(points)} points failed.")


def _run_hydra(config_name: str, task: Callable[[DictConfig], None]) -> None:
    """An error before the task starts is about the command line. A later one is the task's."""
    started = False

    def watched(config: DictConfig) -> None:
        nonlocal started
        started = True
        task(config)

    wants_traceback = bool(os.environ.get(FULL_ERROR))
    os.environ[FULL_ERROR] = "1"
    if sys.version_info >= (3, 14):
        # argparse now validates each help text as it is added, and one of Hydra's is not a string.
        argparse.ArgumentParser._check_help = lambda *_: None  # type: ignore[attr-defined]
    try:
        hydra.main("pkg://drafthead.configs", config_name, version_base="1.3")(watched)()
    except HYDRA_ERRORS as error:
        if started or wants_traceback:
            raise
        raise InputError(explain(error, config_name, sys.argv[1:])) from error
    finally:
        if not wants_traceback:
            del os.environ[FULL_ERROR]


class _PrintableFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return printable(super().formatMessage(record))


def _set_up() -> None:
    logger = logging.getLogger("drafthead")
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.setFormatter(_PrintableFormatter())
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
    if "" not in sys.path:
        sys.path.append("")  # where a user's own drafter may be


@contextmanager
def exit_on_input_error() -> Iterator[None]:
    """Exit without a traceback on an error that the user can fix, or on Ctrl-C."""
    try:
        yield
    except InputError as error:
        sys.exit(printable(f"Error: {error}"))
    except PermissionError as error:  # even `Path.exists` raises it, inside a closed folder
        if error.filename is None:
            raise
        sys.exit(printable(f"Error: Cannot open {error.filename}: {error.strerror}."))
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(130)
