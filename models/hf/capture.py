"""Deciding on loading how the adapter runs a model: with which attention, and in which graphs."""

from contextlib import suppress
from itertools import chain

import torch

from drafthead.errors import InputError, first_line
from drafthead.kernels import ops
from drafthead.kernels.host_syncs import HostSyncs, forbidding_syncs
from drafthead.models.hf.adapter import Adapter
from drafthead.models.hf.self_check import check_tree
from drafthead.models.loading.config import CHUNKED


@torch.no_grad()
def check_and_configure(model: Adapter) -> None:
    """Try the kernel first. The model's own attention comes last, so a real error is raised."""
    model.uses_kernel = _may_use_kernel(model)
    with ops.using("twins"):  # so that no kernel is compiled for these shapes
        if model.uses_kernel:
            with suppress(InputError, RuntimeError):
                check_tree(model)
                _choose_graphs(model)
                return
        model.uses_kernel = model.can_capture_prefill = False
        check_tree(model)
        model.reads_whole_cache = True
        _choose_graphs(model)
        model.reads_whole_cache = model.can_capture_step and model.device.type == "cuda"


def _may_use_kernel(model: Adapter) -> bool:
    """On a GPU, the kernel's twin is slower than the model's own attention."""
    return (
        getattr(model.body, "_supports_attention_backend", False)
        and model.config._attn_implementation == "sdpa"
        and CHUNKED not in model.layer_types
        and (model.device.type == "cpu" or ops.uses_triton(model.device))
    )


def _choose_graphs(model: Adapter) -> None:
    tensors = chain(model.body.parameters(), model.body.buffers())
    if any(tensor.device != model.device for tensor in tensors):
        model.run_eagerly("it is sharded or offloaded")
        return
    try:
        _passes(model)  # a graph is warmed up too, so what only a first pass does is no obstacle
        with HostSyncs(model.device) as syncs:
            _passes(model)
        if syncs.found:
            model.run_eagerly(f"its code syncs with the host ({syncs.found[0]})")
            return
        with forbidding_syncs(model.device):
            _passes(model)
    except RuntimeError as error:  # it has passed the self-check, so only a graph's terms fail it
        model.run_eagerly(f"its code fails where it would be captured ({first_line(error)})")


def _passes(model: Adapter) -> None:
    """One of each kind that a graph may hold, since a model's code may branch on their shapes."""
    positions, cache = torch.arange(4, device=model.device).repeat(2, 1), model.new_cache(2, 16)
    tokens = positions + model.spec.vocab_size // 8
    chain_mask = positions[:, :, None] >= positions[:, None]
    if model.can_capture_prefill:
        model.forward(tokens, positions)
        model.forward(tokens, positions, cache)
    model.forward(tokens, positions, cache, chain_mask)
    model.forward(tokens[:1, :1], positions[:1, :1], model.new_cache(1, 16), chain_mask[:1, :1, :1])
