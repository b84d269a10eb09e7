"""The mixture-of-experts feed-forward block."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.errors import InputError, require_count
from drafthead.kernels import ops
from drafthead.kernels.structs import Experts, Norm
from drafthead.kernels.twins.norm import fold_gain
from drafthead.models.native.feed_forward import SwiGLUSpec
from drafthead.models.native.layer import FeedForward, ForwardPass, Residual, Shapes
from drafthead.models.native.linear import InputLinear, RMSNorm
from drafthead.models.native.loader import Loader

ROUTER, SHARED_GATE = "mlp.gate", "mlp.shared_expert_gate"
SHARED = ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj", "mlp.shared_expert.down_proj")
GATE_UP, DOWN = "mlp.experts.gate_up_proj", "mlp.experts.down_proj"
# A checkpoint stacks all experts in those two tensors, or stores these matrices for each expert.
STACKED = {GATE_UP: ("gate_proj", "up_proj"), DOWN: ("down_proj",)}


@dataclass(frozen=True)
class SparseMoE(FeedForward):
    """Three launches for one token, and five for a tree, with or without a shared expert."""

    router: InputLinear
    experts: Experts
    why_not_captured: str | None = None

    def forward(self, stream: Residual, inputs: ForwardPass) -> Residual:
        norm = Norm(None, self.router.norm.eps, stream.squares)
        return Residual(*ops.add_experts(stream.x, self.router(stream), self.experts, norm))


@dataclass(frozen=True)
class ExpertsSpec:
    norm: str = "post_attention_layernorm"
    renormalize: bool | str = "norm_topk_prob"  # the top-k gates, or the config's key that says so
    shared_expert: bool = False  # which every token takes, behind a sigmoid gate

    def of_layer(self, config: Any, index: int) -> "ExpertsSpec | SwiGLUSpec":
        """A config may keep some layers dense."""
        step = getattr(config, "decoder_sparse_step", 1)
        is_dense = index in getattr(config, "mlp_only_layers", ()) or (index + 1) % step
        return SwiGLUSpec(self.norm) if is_dense or not config.num_experts else self

    def check_config(self, name: str, config: Any) -> None:
        for key in ("decoder_sparse_step", "moe_intermediate_size", "num_experts_per_tok"):
            require_count(f"The {key} of {name}", getattr(config, key, 1))
        if config.num_experts and config.num_experts < config.num_experts_per_tok:
            raise InputError(f"The num_experts_per_tok of {name} exceeds its num_experts.")

    def shapes(self, config: Any) -> Shapes:
        count, hidden, inner = config.num_experts, config.hidden_size, config.moe_intermediate_size
        shapes: Shapes = {f"{ROUTER}.weight": (count, hidden)}
        shapes |= {GATE_UP: (count, 2 * inner, hidden), DOWN: (count, hidden, inner)}
        if self.shared_expert:
            wide = config.shared_expert_intermediate_size
            sizes = (wide, hidden), (wide, hidden), (hidden, wide), (1, hidden)
            names = (f"{name}.weight" for name in (*SHARED, SHARED_GATE))
            shapes |= dict(zip(names, sizes, strict=True))
        return shapes

    def load(self, loader: Loader, index: int) -> SparseMoE:
        config, norm = loader.config, loader.norm(loader.path(index, self.norm))
        if loader.quant:
            raise InputError(f"quant does not work on a mixture of experts, such as {loader.name}.")
        assert isinstance(norm, RMSNorm)
        assert norm.gain is not None
        router = loader.joined(index, [ROUTER])[0]
        gate_up, down = (_stacked(loader, loader.path(index, name)) for name in STACKED)
        if self.shared_expert:
            shared_gate_up, shared_down = _shared_as_experts(loader, index)
            gate_up, down = torch.cat([gate_up, shared_gate_up]), torch.cat([down, shared_down])
            gate = loader.joined(index, [SHARED_GATE])[0]
            router = torch.cat([router, gate.expand(len(shared_down), -1)])
        for matrix in gate_up:  # one at a time, since it goes through fp32
            matrix.copy_(fold_gain(matrix, norm.gain))
        router = F.pad(router, (0, 0, 0, -len(router) % 8))  # for cuBLAS's aligned kernels

        key, shared = self.renormalize, len(down) - config.num_experts
        renormalize = bool(getattr(config, key) if isinstance(key, str) else key)
        has_kernels = ops.uses_triton(loader.device)
        return SparseMoE(
            loader.input_linear(index, self.norm, router, None),
            Experts(gate_up, down, config.num_experts_per_tok, shared, renormalize),
            None if has_kernels else "without Triton, its experts are chosen on the host",
        )


def as_stored(shapes: Shapes, stored: Collection[str]) -> Shapes:
    """`shapes`, with each expert's own matrices in place of a stack that `stored` lacks."""
    found: Shapes = {}
    for key, shape in shapes.items():
        if key in stored or not key.endswith(tuple(STACKED)):
            found[key] = shape
            continue
        for names in _matrix_names(key, shape[0]):
            found |= dict.fromkeys(names, (shape[1] // len(names), shape[2]))
    return found


def _matrix_names(stack: str, count: int) -> list[list[str]]:
    """For each expert, the matrices that make its part of a stack."""
    parts = next(parts for end, parts in STACKED.items() if stack.endswith(end))
    prefix = stack.rpartition(".")[0]
    return [[f"{prefix}.{expert}.{part}.weight" for part in parts] for expert in range(count)]


def _stacked(loader: Loader, key: str) -> Tensor:
    if key in loader.tensors:
        return loader.tensor(key).contiguous()
    names = _matrix_names(key, loader.config.num_experts)
    matrices = torch.stack([loader.tensor(name) for own in names for name in own])
    return matrices.view(len(names), -1, matrices.shape[2])


def _shared_as_experts(loader: Loader, index: int) -> tuple[Tensor, Tensor]:
    """SwiGLU is a sum over its inner channels, so a wide expert is several of the routed size."""
    inner = loader.config.moe_intermediate_size
    gate, up, down = (loader.joined(index, [name])[0] for name in SHARED)
    gate, up, down = (
        F.pad(rows, (0, 0, 0, -len(rows) % inner)).unflatten(0, (-1, inner))
        for rows in (gate, up, down.T)
    )
    return torch.cat([gate, up], 1), down.mT.contiguous()
