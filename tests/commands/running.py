"""Running the commands on a tiny budget."""

import contextlib
import io
import json
import logging
import sys
from typing import NamedTuple

import pytest
from matplotlib.figure import Figure

from drafthead import cli
from tests.helpers import chat_of

TRAIN = [
    "data.conversations=40",
    "data.prompt_tokens=6",
    "data.answer_tokens=24",
    "train.batch_tokens=256",
    "train.max_steps=4",
]
EVAL = ["bench.limit=2", "bench.transformers_prompts=0", "max_new_tokens=16", "report=false"]
CHATS = [{"messages": chat_of(f"question {i}", f"the answer is {i}, as ever.")} for i in range(20)]


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


def without_pdfs(patch):
    """A figure's PDF takes longer than a tiny run. tests/eval/report/test_page.py saves them."""
    save = Figure.savefig
    patch.setattr(Figure, "savefig", lambda self, path: path.suffix == ".pdf" or save(self, path))


def command(folder, *arguments):
    """`drafthead ARGUMENTS device=cpu` in `folder`, without a new process's slow start."""
    out, err, status = io.StringIO(), io.StringIO(), 0
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        patch.chdir(folder)
        without_pdfs(patch)
        patch.setattr(sys, "argv", ["drafthead", *arguments, "device=cpu"])
        patch.setattr(logging.getLogger("drafthead"), "handlers", [])
        try:
            cli.main()
        except SystemExit as stop:
            status = 1 if isinstance(stop.code, str) else stop.code or 0
            err.write(stop.code if isinstance(stop.code, str) else "")
    return Outcome(status, out.getvalue(), err.getvalue())


def succeed(folder, *arguments):
    outcome = command(folder, *arguments)
    assert outcome.status == 0, outcome.err
    return outcome


def train(folder, model, *arguments):
    return succeed(folder, "train", f"model.name={model}", *TRAIN, "output_dir=run", *arguments)


def evaluate(folder, *arguments):
    outcome = succeed(folder, "eval", *EVAL, "output_dir=run", *arguments)
    return json.loads((folder / "run/results.json").read_bytes()), outcome


def losses(folder):
    return [json.loads(line)["loss"] for line in (folder / "run/metrics.jsonl").open()]


def assert_one_sentence(outcome, *words):
    assert outcome.status != 0
    (line,) = outcome.err.splitlines()
    assert line.startswith("Error: ")
    assert line.endswith(".")
    assert all(word in line for word in words), line
