"""The ops that the rest of the code calls. Each dispatches to a Triton kernel or its PyTorch twin.

The twin, in twins/, documents the op. The kernel, in fused/, has the same name and signature.

Shape letters, here and everywhere: B batch, T time, N nodes, H hidden, V vocabulary, D head dim,
S cache slots, P nodes on a path (depth + 1), W frontier width, C candidates, R rows or roots,
A draft starts in training, E a draft vector's width, F the features' width, K and M other counts.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, TypeVar

import torch

from drafthead.errors import InputError
from drafthead.kernels.modes import ONE_OFF_TREE
from drafthead.kernels.triton_support import load_triton_driver, triton_runs_on
from drafthead.kernels.twins import (
    attention,
    conv,
    delta_rule,
    experts,
    gate,
    gemm,
    loss,
    norm,
    rope,
    topk,
    truncation,
    verify,
)
from drafthead.kernels.twins.drafting import (
    block,
    block_tree,
    gather_scatter,
    lookup,
    redrafter,
    tree,
)

if TYPE_CHECKING:
    from drafthead.kernels import fused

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
        return triton_runs_on(device)
    return _backend == "triton"


@cache
def _import_kernels(on_gpu: bool) -> None:
    """Deferred to the first launch, since Triton may not be installed."""
    global fused
    from drafthead.kernels import fused

    if on_gpu:
        load_triton_driver()


def _op(
    twin: Callable[Args, Out], kernel: Callable[[], Callable[Args, Out]]
) -> Callable[Args, Out]:
    @wraps(twin)
    def op(*args: Args.args, **kwargs: Args.kwargs) -> Out:
        first: Any = args[0]
        device = (first[0] if isinstance(first, tuple) else first).device
        if not uses_triton(device):
            return twin(*args, **kwargs)
        on_gpu = device.type == "cuda"
        _import_kernels(on_gpu)
        if on_gpu and device.index != torch.cuda.current_device():
            with torch.cuda.device(device):  # Triton launches on the current device
                return kernel()(*args, **kwargs)
        return kernel()(*args, **kwargs)

    return op


def _tree_op(
    twin: Callable[Args, Out], kernel: Callable[[], Callable[Args, Out]]
) -> Callable[Args, Out]:
    """An op whose kernel is compiled for each tree shape, and whose twin can stand in exactly."""
    dispatch = _op(twin, kernel)

    @wraps(twin)
    def op(*args: Args.args, **kwargs: Args.kwargs) -> Out:
        return (twin if ONE_OFF_TREE else dispatch)(*args, **kwargs)

    return op


# A transformer layer. Its linear, norm, RoPE and attention have gradients.
linear = _op(gemm.linear, lambda: fused.linear)
add_linear = _op(gemm.add_linear, lambda: fused.add_linear)
rms_norm = _op(norm.rms_norm, lambda: fused.rms_norm)
apply_rope = _op(rope.apply_rope, lambda: fused.apply_rope)
rope_cos_sin = _op(rope.rope_cos_sin, lambda: fused.rope_cos_sin)
qkv_rope_cache = _op(rope.qkv_rope_cache, lambda: fused.qkv_rope_cache)
tree_kv_span = _op(tree.tree_kv_span, lambda: fused.tree_kv_span)
tree_attention = _op(attention.tree_attention, lambda: fused.tree_attention)

# A mixture of experts, which has no gradient
add_experts = _op(experts.add_experts, lambda: fused.add_experts)
# Gated DeltaNet, and gated attention
causal_conv = _op(conv.causal_conv, lambda: fused.causal_conv)
commit_conv = _op(conv.commit_conv, lambda: fused.commit_conv)
chunk_delta_rule = _op(delta_rule.chunk_delta_rule, lambda: fused.chunk_delta_rule)
tree_delta_rule = _op(delta_rule.tree_delta_rule, lambda: fused.tree_delta_rule)
commit_delta_rule = _op(delta_rule.commit_delta_rule, lambda: fused.commit_delta_rule)
gate_heads = _op(gate.gate_heads, lambda: fused.gate_heads)

# A drafter and its loss, forward and backward
gather_nodes = _op(gather_scatter.gather_nodes, lambda: fused.gather_nodes)
norm_concat = _op(gather_scatter.norm_concat, lambda: fused.norm_concat)
write_kv = _op(gather_scatter.write_kv, lambda: fused.write_kv)
window_span = _op(gather_scatter.window_span, lambda: fused.window_span)
res_block = _op(redrafter.res_block, lambda: fused.res_block)
rnn_cell = _op(redrafter.rnn_cell, lambda: fused.rnn_cell)
convolve = _op(block.convolve, lambda: fused.convolve)
gated_message = _op(block.gated_message, lambda: fused.gated_message)
vocab_loss = _op(loss.vocab_loss, lambda: fused.vocab_loss)
distillation_loss = _op(loss.distillation_loss, lambda: fused.distillation_loss)

# Drafting and verification
truncation_threshold = _op(truncation.truncation_threshold, lambda: fused.truncation_threshold)
top_tokens = _op(topk.top_tokens, lambda: fused.top_tokens)
grow_tree = _tree_op(tree.grow_tree, lambda: fused.grow_tree)
stop_unsure = _tree_op(tree.stop_unsure, lambda: fused.stop_unsure)
rerank_tokens = _op(block_tree.rerank_tokens, lambda: fused.rerank_tokens)
grow_block = _tree_op(block_tree.grow_block, lambda: fused.grow_block)
find_chains = _op(lookup.find_chains, lambda: fused.find_chains)
offer_chains = _op(lookup.offer_chains, lambda: fused.offer_chains)
select_tree = _tree_op(tree.select_tree, lambda: fused.select_tree)
accept_path = _tree_op(verify.accept_path, lambda: fused.accept_path)
commit_kv = _op(verify.commit_kv, lambda: fused.commit_kv)
append_tokens = _op(verify.append_tokens, lambda: fused.append_tokens)
