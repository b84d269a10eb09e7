"""The files in this folder were written by releases, and every later one must open them.

Never write one again: a new format version gets a new file. The heads were trained on `model/`.
The files of logits and recorded.json hold what the release that wrote a file read from it.
"""

import json
import shutil
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load_file

from drafthead.drafters.search import Roots
from drafthead.models.loading.pretrained import load_pretrained
from tests.export.exporting import draft_logits

FOLDER = Path(__file__).parent
RECORDED = json.loads((FOLDER / "recorded.json").read_bytes())
LOGITS = load_file(FOLDER / "logits.safetensors")  # by the head's folder
LOGITS |= load_file(FOLDER / "mtp_logits.safetensors")
HEADS = sorted(LOGITS)
BLOCK_LOGITS = load_file(FOLDER / "block_logits.safetensors")
TOKENS = [1, 9, 4, 30, 17, 17, 41, 6]


@cache
def base(device="cpu"):
    return load_pretrained(FOLDER / "model", "float32", device)


def copy_of(name, parent):
    return shutil.copytree(FOLDER / name, parent / "head")


@torch.no_grad()
def logits_of(head):
    """[3, 5, V]: at three depths, from each of the first five of TOKENS."""
    model, tokens = base().model, torch.tensor(TOKENS)
    head.attach(model)
    _, features = model.forward(tokens[None, :5], torch.arange(5)[None], layers=head.layers)
    return draft_logits(head, features[0], model.embed(tokens[1:]))


@torch.no_grad()
def block_logits_of(head):
    """The same for a block drafter, with any rescoring, and over its draft vocabulary."""
    model, tokens, positions = base().model, torch.tensor([TOKENS]), torch.arange(5)[None]
    head.attach(model)
    hidden, features = model.forward(tokens[:, :5], positions, layers=head.layers)
    roots = Roots(tokens[:, 1:6], *head.begin(features, hidden, positions, None))
    return torch.cat(list(head.drafted_logits(model.embed, roots, tokens[:, 1:].unfold(1, 3, 1))))
