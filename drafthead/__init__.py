"""Train speculative-decoding heads and decode with them. Names load on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from drafthead import nn as nn
    from drafthead.commands.python_api import evaluate, train
    from drafthead.data.readers.conversations import read_conversations
    from drafthead.decoding.expansion import expand
    from drafthead.decoding.trees import TreeBuilder
    from drafthead.decoding.verification.verifiers import Verifier
    from drafthead.drafters.base import Drafter
    from drafthead.errors import InputError
    from drafthead.kernels.linear import linear
    from drafthead.kernels.ops import select_tree
    from drafthead.kernels.quantization import quantize
    from drafthead.loading import Decoder, load_head
    from drafthead.testing.conformance import check_drafter
    from drafthead.training.losses import Loss

__version__ = "0.1.0"
__all__ = [
    "Decoder",
    "Drafter",
    "InputError",
    "Loss",
    "TreeBuilder",
    "Verifier",
    "check_drafter",
    "evaluate",
    "expand",
    "linear",
    "load_head",
    "quantize",
    "read_conversations",
    "select_tree",
    "train",
]

_HOMES = {
    "Decoder": "drafthead.loading",
    "Drafter": "drafthead.drafters.base",
    "InputError": "drafthead.errors",
    "Loss": "drafthead.training.losses",
    "TreeBuilder": "drafthead.decoding.trees",
    "Verifier": "drafthead.decoding.verification.verifiers",
    "check_drafter": "drafthead.testing.conformance",
    "evaluate": "drafthead.commands.python_api",
    "expand": "drafthead.decoding.expansion",
    "linear": "drafthead.kernels.linear",
    "load_head": "drafthead.loading",
    "quantize": "drafthead.kernels.quantization",
    "read_conversations": "drafthead.data.readers.conversations",
    "select_tree": "drafthead.kernels.ops",
    "train": "drafthead.commands.python_api",
}


def __getattr__(name: str) -> Any:
    if name == "nn":
        return import_module("drafthead.nn")
    if name not in _HOMES:
        raise AttributeError(f"module 'drafthead' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
