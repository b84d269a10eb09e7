"""DFlash2: DFlash with short convolutions along the block, and a selector among its candidates.

Each attention and each SwiGLU f, with its normed input y, is wrapped in two causal convolutions:

    x ← x + conv₂(f(conv₁(y)))
    convᵢ(z)[k] ← the sum over taps j of (baseᵢⱼ + linear(y[k])ᵢⱼ) ⊙ z[k - j]

The base is per channel, and a group of channels shares the second term. After the token a, each
of a depth's best tokens c scores logit(c) + ⟨A[a] ⊙ linear(h), C[c]⟩; see reranking.py.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drafthead.drafters.block_layer import Block, BlockLayer, LayerSpec
from drafthead.drafters.layers import Linear
from drafthead.drafters.reranking import Reranking
from drafthead.drafters.search import Embed, Roots, State
from drafthead.errors import InputError, require_count
from drafthead.kernels import ops
from drafthead.models.base import ModelSpec


class Convolutions(nn.Module):
    """The pair around one sublayer. Both start as the identity."""

    def __init__(self, hidden: int, taps: int, group_size: int) -> None:
        super().__init__()
        self.shape = 2, taps, hidden // group_size  # side, tap, group
        self.base_kernel = nn.Parameter(F.pad(torch.ones(2, 1, hidden), (0, 0, 0, taps - 1)))
        self.kernel_projection = Linear(hidden, 2 * taps * hidden // group_size)
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, x: Tensor, y: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        """`x + conv₂(sublayer(conv₁(y)))`, for x and its normed y [B, R, S, H]."""
        before, after = self.kernel_projection(y).unflatten(-1, self.shape).unbind(3)
        y = sublayer(ops.convolve(y, self.base_kernel[0], before))
        return ops.convolve(y, self.base_kernel[1], after, x)


class ConvLayer(BlockLayer):
    def __init__(self, spec: LayerSpec, taps: int, group_size: int) -> None:
        super().__init__(spec)
        self.attention_conv = Convolutions(spec.hidden, taps, group_size)
        self.mlp_conv = Convolutions(spec.hidden, taps, group_size)

    def forward(self, x: Tensor, block: Block) -> Tensor:
        def attention(y: Tensor) -> Tensor:
            return self.attention_out(self.attend(y, None, block))

        def mlp(y: Tensor) -> Tensor:
            return self.mlp.down(self.mlp.gate_up(y, activation="swiglu"))

        x = self.attention_conv(x, self.attention_norm(x), attention)
        return self.mlp_conv(x, self.mlp_norm(x), mlp)

    def freeze(self) -> None:
        """A convolution lies between each norm and its GEMM, so nothing folds."""
        self.frozen_kv = self.kv_weight


class DFlash2(Reranking):
    def __init__(
        self,
        base: ModelSpec,
        *,
        conv_kernel_size: int,
        conv_group_size: int,
        selector_rank: int,
        selector_top_k: int,
        **backbone: Any,
    ) -> None:
        own = {
            "conv_kernel_size": conv_kernel_size,
            "conv_group_size": conv_group_size,
            "selector_rank": selector_rank,
            "selector_top_k": selector_top_k,
        }
        for name, count in own.items():
            require_count(f"drafter.{name}", count)
        if base.hidden_size % conv_group_size:
            raise InputError(
                f"drafter.conv_group_size={conv_group_size} does not divide the hidden size, "
                f"{base.hidden_size}."
            )
        super().__init__(base, **backbone)
        require_count("drafter.conv_kernel_size", conv_kernel_size, most=self.block_size)
        self.options |= own
        self.top_k = min(selector_top_k, self.vocab_size)
        self.selector = Linear(base.hidden_size, selector_rank)
        self.predecessors = nn.Parameter(0.02 * torch.randn(base.vocab_size, selector_rank))
        self.successors = nn.Parameter(0.02 * torch.randn(self.vocab_size, selector_rank))
        sizes = conv_kernel_size, conv_group_size
        self.blocks = nn.ModuleList(ConvLayer(spec, *sizes) for spec in self.specs)

    def slots(self, embed: Embed, roots: Roots, depth: int) -> State:
        states = self.run_block(embed, roots, depth)
        return states, self.selector(states)

    def queries(self, slots: State, previous: Tensor) -> Tensor:
        selected = slots[1][..., None, :]
        return self.look_up(self.predecessors, previous).to(selected.dtype) * selected

    def keys(self) -> Tensor:
        return self.successors

    def vocabulary_weights(self, depth: int) -> set[Tensor]:
        return {self.predecessors, self.successors}
