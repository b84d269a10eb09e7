"""Short runs of the training loop on fixed text."""

import json
from contextlib import contextmanager

import pytest
import torch

from drafthead.data.corpus import Corpus
from drafthead.decoding.trees import make_tree
from drafthead.training.checkpoints import Checkpoints
from drafthead.training.losses import LossSettings
from drafthead.training.optimizers import OptimizerSettings
from drafthead.training.run_folder import RunFolder
from drafthead.training.settings import TrainSettings
from drafthead.training.trainer import Trainer
from tests.helpers import DEVICE, needs_gpu, random_head

# Answers of 2 to 24 tokens. Six steps of 64 tokens go into the second epoch.
CORPUS = Corpus.of(
    ([3 + i, 7, 5 + i][: 1 + i % 3], [3 + (i + j * j) % 40 for j in range(2 + i * 7 % 23)])
    for i in range(18)
)
CAPTURED = [False, pytest.param(True, marks=needs_gpu)]
# A GPU adds in no fixed order, and its Muon rounds to bf16.
CLOSE = {"atol": 1e-3 if DEVICE.type == "cuda" else 5e-5, "rtol": 0}
SAME = CLOSE if DEVICE.type == "cuda" else {"atol": 0, "rtol": 0}


class Killed(BaseException):
    pass


def run(base, folder, head="redrafter", resume=False, corpus=CORPUS, **changes):
    """`changes` are to the settings under `train`, or `lr`, `optimizer`, `loss`, `tree`, `seed`."""
    torch.manual_seed(1 + resume)  # a resumed run must not depend on it
    head = random_head(base, head) if isinstance(head, str) else head
    kind, lr, seed = (
        changes.pop("optimizer", "adamw"),
        changes.pop("lr", 0.01),
        changes.pop("seed", 0),
    )
    optimizer = OptimizerSettings(kind, lr, 0.1, 0.3, 1) if isinstance(kind, str) else kind
    loss = changes.pop("loss", "kl")
    loss = LossSettings(loss, 3, 0.85) if isinstance(loss, str) else loss
    usual = {"max_steps": 6, "max_seconds": None, "batch_tokens": 64, "held_out": 1, "checks": 1}
    usual |= {"capture": False, "save_dtype": "float32", "checkpoint_seconds": 0}
    sizes = {"nodes": 12, "width": 3, "depth": min(head.max_depth or 3, 3)}
    tree = make_tree(sizes | changes.pop("tree", {}), DEVICE)
    settings = TrainSettings(**usual | changes)
    output = RunFolder(folder, resume=resume)
    return Trainer(base.model, head, corpus, tree, settings, loss, optimizer, seed, output).train()


@contextmanager
def before_step(number, action):
    """Within, `action` is called ahead of a run's `number`th step since it started or resumed."""
    train_step, steps = Trainer.train_step, iter(range(1, 10**9))

    def watched(*args):
        if next(steps) == number:
            action()
        return train_step(*args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "train_step", watched)
        yield


@contextmanager
def killed_after(steps):
    def kill():
        raise Killed

    with before_step(steps + 1, kill), pytest.raises(Killed):
        yield


def last_checkpoint(folder):
    return Checkpoints(folder / "checkpoints").load()


def last_weights(folder):
    return last_checkpoint(folder).head


def logged_metrics(folder):
    records = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{key: record[key] for key in record.keys() - {"seconds"}} for record in records]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
