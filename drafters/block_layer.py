"""A block drafter's Qwen3 layer, whose queries are a block's slots: a root, then mask tokens.

S is the block's size. A block attends to the text before its root, and to itself.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from drafthead.drafters.layers import Context, Linear, RMSNorm, SwiGLU, attention, store_kv
from drafthead.kernels import ops
from drafthead.kernels.structs import Norm
from drafthead.models.cache import KVCache

Rope = Callable[[Tensor, Tensor, Norm], Tensor]  # x [B, N, heads, D], positions [B, N], its norm
CosSin = tuple[Tensor, Tensor]


class ContextKV(NamedTuple):
    """A block drafter's context: each layer's keys and values of the verified text."""

    layers: list[Context]
    cache: KVCache | None  # in decoding


class Block(NamedTuple):
    """What the layers of one pass share. A tensor is [B, R, S] unless stated."""

    positions: Tensor
    ends: Tensor  # the slot after each one's own, were the block appended to its text
    first: dict[int | None, Tensor]  # for each layer's window: the first slot that is attended to
    context: ContextKV
    rope: Rope
    cos_sin: CosSin | None  # [B, S, D/2], where RoPE and the cache write join the QKV GEMM
    start: Tensor  # [B]: then the root's cache slot


class LayerSpec(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    mlp_size: int
    eps: float
    layer_index: int
    window: int | None
    causal: bool  # within the block


class BlockLayer(nn.Module):
    frozen_kv: Tensor | None  # `kv_weight`, kept from before any norm was folded into it

    def __init__(self, spec: LayerSpec) -> None:
        super().__init__()
        self.spec, hidden, size = spec, spec.hidden, spec.head_size
        self.attention_norm, self.mlp_norm = RMSNorm(hidden, spec.eps), RMSNorm(hidden, spec.eps)
        self.qkv = Linear(hidden, (spec.heads + 2 * spec.kv_heads) * size)
        self.q_norm, self.k_norm = RMSNorm(size, spec.eps), RMSNorm(size, spec.eps)
        self.attention_out = Linear(spec.heads * size, hidden)
        self.mlp = SwiGLU(hidden, spec.mlp_size)
        self.register_buffer("frozen_kv", None, persistent=False)

    @property
    def kv_weight(self) -> Tensor:
        """The rows of `qkv` that the text goes through too, without `attention_norm`."""
        rows = self.qkv.weight[self.attention_out.in_features :]
        return rows if self.frozen_kv is None else self.frozen_kv

    def store_text(
        self,
        c: Tensor,
        positions: Tensor,
        cache: KVCache | None,
        rope: Rope,
        cos_sin: CosSin | None,
    ) -> Context:
        """Add the keys and values of c [B, T, H], and return all the text's."""
        index = self.spec.layer_index
        if cache is None or cos_sin is None:
            keys, values = self._keys_and_values(ops.linear(c, self.kv_weight), positions, rope)
            return store_kv(keys, values, positions, cache, index)
        norms, state = (self.q_norm.inline, self.k_norm.inline), cache.data[index]
        ops.qkv_rope_cache(c, self.kv_weight, None, None, cos_sin, state, cache.lengths, norms)
        return state[0], state[1]

    def _keys_and_values(self, kv: Tensor, positions: Tensor, rope: Rope) -> tuple[Tensor, Tensor]:
        keys, values = kv.unflatten(-1, (2, self.spec.kv_heads, -1)).unbind(2)
        return rope(keys, positions, self.k_norm.inline), values

    def forward(self, x: Tensor, block: Block) -> Tensor:
        """x is [B, R, S, H]."""
        attended = self.attend(x, self.attention_norm.inline, block)
        x, squares = ops.add_linear(attended, self.attention_out.weight, None, x)
        norm = self.mlp_norm.inline._replace(squares=squares)
        return self.mlp.down(self.mlp.gate_up(x, norm=norm, activation="swiglu"), residual=x)

    def attend(self, x: Tensor, norm: Norm | None, block: Block) -> Tensor:
        spec, shape, positions = self.spec, block.positions.shape, block.positions.flatten(1)
        x, cache, first = x.flatten(1, 2), block.context.cache, block.first[spec.window]
        context = block.context.layers[spec.layer_index]
        if cache is not None and block.cos_sin is not None:
            norms, state = (self.q_norm.inline, self.k_norm.inline), cache.data[spec.layer_index]
            rest = block.cos_sin, state, block.start, norms
            q = ops.qkv_rope_cache(x, self.qkv.weight, None, norm, *rest)
        else:
            q, kv = self.qkv(x, norm=norm).tensor_split([self.attention_out.in_features], dim=-1)
            q = block.rope(q.unflatten(-1, (spec.heads, -1)), positions, self.q_norm.inline)
            keys, values = self._keys_and_values(kv, positions, block.rope)
            if cache is not None:
                store_kv(keys, values, positions, cache, spec.layer_index)
        if cache is not None:
            # One root for each sequence: its block is in the cache, where the next accepted path
            # overwrites it, and one launch serves all the slots.
            ends = block.ends if spec.causal else block.ends[..., -1:].expand(shape)
            return attention(q, context, (ends.flatten(1), first.flatten(1))).reshape(*shape, -1)
        # Many roots: a call for each slot, so that a block's keys are not copied for each query.
        own = torch.stack([keys, values], dim=2).unflatten(1, shape[1:])
        end = block.ends[..., 0] - 1
        attended = [
            attention(
                queries, context, (end, first[..., k]), own[:, :, : k + 1 if spec.causal else None]
            )
            for k, queries in enumerate(q.unflatten(1, shape[1:]).unbind(2))
        ]
        return torch.stack(attended, dim=2).flatten(3)

    def freeze(self) -> None:
        self.frozen_kv = self.kv_weight.clone()
        self.attention_norm.fold_into(self.qkv)
        self.mlp_norm.fold_into(self.mlp.gate_up)
