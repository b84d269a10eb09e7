"""The multi-token prediction (MTP) layer of Qwen3.5 and Qwen3-Next: one decoder layer, repeated.

With h the base model's final state at position t, and e the latest token's embedding:

    at each depth:  a ← linear([norm(e), norm(h)])
                    q, k, v, z ← linear(norm(a)), with QK norms, and RoPE at position t + depth
                    a ← a + linear(sigmoid(z) * attention(q; the text, the ancestors, and itself))
                    a ← a + swiglu(norm(a)), or a mixture of experts
                    h ← norm(a), and logits ← the base model's output·h

The text's keys and values are those of depth 0. The two norms of a have no gain, since the matrices
that follow them hold it. The options after `draft_vocab_size` are for a checkpoint's own layer.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from drafthead.drafters.base import Drafter
from drafthead.drafters.layers import (
    NO_WINDOW,
    Context,
    Linear,
    RMSNorm,
    SwiGLU,
    attention,
    causal_span,
    store_kv,
)
from drafthead.drafters.search import State
from drafthead.errors import InputError, require_count, require_flag, require_number
from drafthead.kernels import ops
from drafthead.kernels.structs import Experts
from drafthead.kernels.twins.experts import route
from drafthead.kernels.twins.swiglu import silu_mul
from drafthead.models.base import BaseModel, ModelSpec
from drafthead.models.cache import KVCache
from drafthead.models.native.rope import Rope
from drafthead.models.workload import Workload

TRAINING_CHANNELS = 8192  # of the experts that run together in training


class MixtureOfExperts(nn.Module):
    """Decoding runs each token's own experts. Training runs all, most with a gate of 0."""

    def __init__(
        self, width: int, count: int, inner: int, top_k: int, shared: int, renormalize: bool
    ) -> None:
        super().__init__()
        require_count("The experts' count", count)
        require_count("The experts' inner", inner)
        require_count("The experts' shared", shared, least=0, most=count - 1)
        require_count("The experts' top_k", top_k, most=count - shared)
        require_flag("The experts' renormalize", renormalize)
        self.router, self.routing = Linear(width, count), (top_k, shared, renormalize)
        self.gate_up = nn.Parameter(torch.empty(count, 2 * inner, width).normal_(0, width**-0.5))
        self.down = nn.Parameter(torch.empty(count, width, inner).normal_(0, inner**-0.5))
        self.is_frozen = False

    def forward(self, x: Tensor, norm: RMSNorm) -> Tensor:
        """`x + experts(norm(x))`."""
        experts = Experts(self.gate_up, self.down, *self.routing)
        logits = self.router(x, norm=norm.inline)
        if self.is_frozen:
            return ops.add_experts(x, logits, experts, norm.inline)[0]
        ids, chosen = route(logits.flatten(0, 1), experts)
        gates = chosen.new_zeros(len(ids), len(self.down)).scatter(1, ids, chosen)
        rows, size = norm(x).flatten(0, 1), max(TRAINING_CHANNELS // self.down.shape[2], 1)
        groups = self.gate_up.split(size), self.down.split(size), gates.split(size, 1)
        for group in zip(*groups, strict=True):
            y = checkpoint(_mixture, rows, *group, use_reentrant=False, preserve_rng_state=False)
            x = x + y.view_as(x)
        return x


def _mixture(rows: Tensor, gate_up: Tensor, down: Tensor, gates: Tensor) -> Tensor:
    inner = silu_mul(F.linear(rows, gate_up.flatten(0, 1)).unflatten(1, (len(down), -1)))
    return torch.einsum("rei,ehi->rh", inner * gates[..., None].to(inner.dtype), down)


class MTP(Drafter):
    usual_depth = 4
    lm_head: Tensor
    frequency_bits: Tensor | None

    def __init__(
        self,
        base: ModelSpec,
        *,
        draft_vocab_size: int | None = None,
        eps: float = 1e-6,
        frequencies: list[float] | None = None,  # of RoPE, for each pair; None is by `rope_theta`
        experts: dict[str, Any] | None = None,  # the arguments of `MixtureOfExperts`
    ) -> None:
        require_number("drafter.eps", eps, zero=True)
        super().__init__(
            base,
            draft_vocab_size=draft_vocab_size,
            eps=eps,
            frequencies=frequencies,
            experts=experts,
        )
        if not (
            base.heads and base.kv_heads and base.head_size and base.mlp_size and base.rope_theta
        ):
            raise InputError("MTP copies the base model's layer, whose sizes are not known.")
        hidden, size, self.theta = base.hidden_size, base.head_size, base.rope_theta
        self.kv_heads, self.head_size = base.kv_heads, size
        self.head_counts = [base.heads, base.kv_heads, base.kv_heads, base.heads]  # q, k, v and z
        self.embedding_norm, self.hidden_norm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.fc, self.qkvz = (
            Linear(2 * hidden, hidden),
            Linear(hidden, sum(self.head_counts) * size),
        )
        self.q_norm, self.k_norm = RMSNorm(size, eps), RMSNorm(size, eps)
        self.attention_out = Linear(base.heads * size, hidden)
        self.mlp = MixtureOfExperts(hidden, **experts) if experts else SwiGLU(hidden, base.mlp_size)
        self.plain_norm, self.norm = RMSNorm(hidden, eps), RMSNorm(hidden, eps)
        self.plain_norm.weight = None
        self.register_buffer("lm_head", None, persistent=False)  # see `attach`
        # As integers, which follow the head to a device but not to half precision
        bits = None if frequencies is None else _checked(frequencies, size // 2).view(torch.int32)
        self.register_buffer("frequency_bits", bits, persistent=False)

    def _project(self, h: Tensor, embeddings: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        """a, q, k, v and z."""
        a = self.fc(
            ops.norm_concat(embeddings, h, self.embedding_norm.inline, self.hidden_norm.inline)
        )
        heads = self.qkvz(a, norm=self.plain_norm.inline).unflatten(2, (-1, self.head_size))
        q, k, v, z = heads.split(self.head_counts, dim=2)
        q, k = self._rotate(q, positions, self.q_norm), self._rotate(k, positions, self.k_norm)
        return a, q, k, v, z

    def _rotate(self, x: Tensor, positions: Tensor, norm: RMSNorm) -> Tensor:
        if self.frequency_bits is None:
            return ops.apply_rope(x, positions, self.theta, norm=norm.inline)
        return Rope(self.frequency_bits.view(torch.float32)).apply(x, positions, norm.inline)

    def begin(
        self, features: Tensor, next_embeddings: Tensor, positions: Tensor, cache: KVCache | None
    ) -> tuple[State, Context]:
        _, _, keys, values, _ = self._project(features, next_embeddings, positions)
        ancestors = features.new_empty(*positions.shape, 0, self.head_size)
        state = features, ancestors, positions, *causal_span(positions, cache, NO_WINDOW)
        return state, store_kv(keys, values, positions, cache)

    def step(
        self, state: State, embeddings: Tensor, depth: int, context: Context
    ) -> tuple[State, Tensor]:
        h, ancestors, positions, *span = state
        a, q, k, v, z = self._project(h, embeddings, positions + depth)
        own = None
        if depth > 0:  # at depth 0, k and v are the text's last entry
            ancestors = torch.cat([ancestors.to(k.dtype), k, v], dim=2)
            own = ancestors.unflatten(2, (depth, 2, self.kv_heads))
        gated = attention(q, context, span, own) * z.sigmoid()
        h = self.norm(self.mlp(self.attention_out(gated.flatten(2), residual=a), self.plain_norm))
        return (h, ancestors, positions, *span), h

    def output(self, depth: int) -> Tensor:
        return self.lm_head

    def new_cache(self, batch: int, slots: int) -> KVCache:
        return KVCache.empty(1, self.kv_heads, self.head_size, batch, slots, self.fc.weight)

    def attach(self, model: BaseModel) -> None:
        self.lm_head = model.output.restricted_to(self.token_ids).weight

    def workloads(self, depth_share: float = 1.0) -> tuple[Workload, Workload]:
        once, each = super().workloads(depth_share)
        if not isinstance(mlp := self.mlp, MixtureOfExperts):
            return once, each
        top_k, shared, _ = mlp.routing
        experts, share = mlp.gate_up.numel() + mlp.down.numel(), (top_k + shared) / len(mlp.down)
        return once, replace(each, weights=each.weights._replace(experts=experts, share=share))

    def freeze(self) -> None:
        if isinstance(self.mlp, MixtureOfExperts):
            self.mlp.is_frozen = True


def _checked(frequencies: list[float], pairs: int) -> Tensor:
    if not isinstance(frequencies, list) or len(frequencies) != pairs:
        raise InputError(f"drafter.frequencies must list {pairs} numbers, half of a head's size.")
    for frequency in frequencies:
        require_number("Each of drafter.frequencies", frequency, most=1, zero=True)
    return torch.tensor(frequencies, dtype=torch.float32)
