"""The Triton implementation of each op, with the name and the signature of its twin."""

from drafthead.kernels.fused.attention.tree_attention import tree_attention
from drafthead.kernels.fused.conv import causal_conv, commit_conv
from drafthead.kernels.fused.delta_rule import chunk_delta_rule, commit_delta_rule, tree_delta_rule
from drafthead.kernels.fused.drafting.block import convolve, gated_message
from drafthead.kernels.fused.drafting.block_tree import grow_block, rerank_tokens
from drafthead.kernels.fused.drafting.gather_scatter import (
    gather_nodes,
    norm_concat,
    window_span,
    write_kv,
)
from drafthead.kernels.fused.drafting.lookup import find_chains, offer_chains
from drafthead.kernels.fused.drafting.redrafter import res_block, rnn_cell
from drafthead.kernels.fused.drafting.tree import grow_tree, select_tree, stop_unsure, tree_kv_span
from drafthead.kernels.fused.experts.grouped import add_experts
from drafthead.kernels.fused.gate import gate_heads
from drafthead.kernels.fused.gemm.linear import add_linear, linear
from drafthead.kernels.fused.loss import distillation_loss, vocab_loss
from drafthead.kernels.fused.norm import rms_norm
from drafthead.kernels.fused.rope import apply_rope, qkv_rope_cache, rope_cos_sin
from drafthead.kernels.fused.topk import top_tokens
from drafthead.kernels.fused.truncation import truncation_threshold
from drafthead.kernels.fused.verify import accept_path, append_tokens, commit_kv

__all__ = [
    "accept_path",
    "add_experts",
    "add_linear",
    "append_tokens",
    "apply_rope",
    "causal_conv",
    "chunk_delta_rule",
    "commit_conv",
    "commit_delta_rule",
    "commit_kv",
    "convolve",
    "distillation_loss",
    "find_chains",
    "gate_heads",
    "gated_message",
    "gather_nodes",
    "grow_block",
    "grow_tree",
    "linear",
    "norm_concat",
    "offer_chains",
    "qkv_rope_cache",
    "rerank_tokens",
    "res_block",
    "rms_norm",
    "rnn_cell",
    "rope_cos_sin",
    "select_tree",
    "stop_unsure",
    "top_tokens",
    "tree_attention",
    "tree_delta_rule",
    "tree_kv_span",
    "truncation_threshold",
    "vocab_loss",
    "window_span",
    "write_kv",
]
