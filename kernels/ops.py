"""The ops that the rest of the code calls, and the one choice between a kernel and its twin.

Shape letters, here and everywhere: B batch, T time, N nodes, H hidden, V vocabulary, D head size,
S cache slots, P nodes on a path (depth + 1), W frontier width, C candidates, R rows.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, ParamSpec, TypeVar

import torch

from drafthead.errors import InputError
from drafthead.kernels.mode import PASSING_TREE
from drafthead.kernels.twins import (
    accept,
    attention,
    dense,
    lookup,
    loss,
    move,
    norm,
    rope,
    top,
    tree,
)
from drafthead.kernels.twins import cutoff as cutting
from drafthead.kernels.twins import linear as layer

Backend = Literal["auto", "triton", "twins"]
Args = ParamSpec("Args")
Out = TypeVar("Out")

_backend: str = os.environ.get("DRAFTHEAD_KERNELS") or "auto"


@contextmanager
def using(backend: Backend) -> Iterator[None]:
    """Force the kernels or the twins. Triton on a CPU needs TRITON_INTERPRET=1."""
    global _backend
    before, _backend = _backend, backend
    try:
        yield
    finally:
        _backend = before


def uses_triton(device: torch.device) -> bool:
    if _backend not in ("auto", "triton", "twins"):
        raise InputError(f"DRAFTHEAD_KERNELS must be auto, triton or twins, not {_backend!r}.")
    if _backend == "auto":
        return device.type == "cuda" and _triton_runs_on(device)
    return _backend == "triton"


@cache
def _triton_runs_on(device: torch.device) -> bool:
    return find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (8, 0)


@cache
def _fused(twin: Callable[..., Any]) -> Callable[..., Any]:
    return getattr(import_module(twin.__module__.replace(".twins.", ".fused.")), twin.__name__)


def _op(twin: Callable[Args, Out]) -> Callable[Args, Out]:
    @wraps(twin)
    def op(*args: Args.args, **kwargs: Args.kwargs) -> Out:
        first: Any = args[0]
        device = (first[0] if isinstance(first, tuple) else first).device
        if not uses_triton(device):
            return twin(*args, **kwargs)
        if device.type == "cuda" and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):  # Triton launches on the current device
                return _fused(twin)(*args, **kwargs)
        return _fused(twin)(*args, **kwargs)

    return op


def _tree_op(twin: Callable[Args, Out]) -> Callable[Args, Out]:
    """Its kernel is compiled for each shape of tree, and gives just what the twin does."""
    usual = _op(twin)

    @wraps(twin)
    def op(*args: Args.args, **kwargs: Args.kwargs) -> Out:
        return (twin if PASSING_TREE else usual)(*args, **kwargs)

    return op


# A transformer layer. Its linear, norm, rotation and attention have gradients.
linear = _op(layer.linear)
add_linear = _op(layer.add_linear)
rms_norm = _op(norm.rms_norm)
rotate = _op(rope.rotate)
angles = _op(rope.angles)
rope_and_cache = _op(rope.rope_and_cache)
ancestry = _op(tree.ancestry)
tree_attention = _op(attention.tree_attention)

# A head and its loss, forward and backward
take = _op(move.take)
join = _op(move.join)
put = _op(move.put)
span = _op(move.span)
res_block = _op(dense.res_block)
rnn_cell = _op(dense.rnn_cell)
vocab_loss = _op(loss.vocab_loss)

# Drafting and acceptance
cutoff = _op(cutting.cutoff)
top_tokens = _op(top.top_tokens)
grow = _tree_op(tree.grow)
find_chains = _op(lookup.find_chains)
offer_chains = _op(lookup.offer_chains)
select_tree = _tree_op(tree.select_tree)
walk = _tree_op(accept.walk)
keep_path = _op(accept.keep_path)
append = _op(accept.append)
