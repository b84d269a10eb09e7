"""Parts that several drafters are made of."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from drafthead.drafters.search import Embed, State
from drafthead.errors import InputError, require_count, require_number
from drafthead.kernels import ops
from drafthead.kernels.structs import Affine, KVSpan, Norm
from drafthead.kernels.twins.drafting.gather_scatter import affine
from drafthead.kernels.twins.norm import fold_gain
from drafthead.models.base import ModelSpec
from drafthead.models.cache import KVCache
from drafthead.models.loading.config import bad_checkpoint
from drafthead.models.native.rope import SCALED, Rope, rope_from_config

# A head attends this far back. It seldom trains on longer texts, and would be lost in them.
WINDOW = 2048
NO_WINDOW = 1 << 30
MAX_LAYERS = 64  # of a head's own decoder layers
Context = tuple[Tensor, Tensor]  # keys and values of the verified text, each [B, KV heads, S, D]


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def forward(self, x: Tensor, **fused: Any) -> Tensor:  # type: ignore[override]
        """`norm`, `activation` and `residual`, as in `ops.linear`, are fused into the GEMM."""
        return ops.linear(x, self.weight, self.bias, **fused)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight: Tensor | None = nn.Parameter(torch.ones(width))
        self.eps = eps

    @property
    def inline(self) -> Norm:
        """For another op to apply."""
        return Norm(self.weight, self.eps)

    def fold_into(self, reader: nn.Linear) -> None:
        """For `freeze`: move the gain into the one layer that reads this norm, to save a launch."""
        if self.weight is not None:
            reader.weight.copy_(fold_gain(reader.weight, self.weight))
        self.weight = None

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)


class SwiGLU(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_up, self.down = Linear(width, 2 * inner), Linear(inner, width)

    def forward(self, x: Tensor, norm: RMSNorm) -> Tensor:
        """`x + swiglu(norm(x))`."""
        return self.down(self.gate_up(x, norm=norm.inline, activation="swiglu"), residual=x)


class Standardize(nn.Module):
    """A fixed shift and scale for each channel, measured once before training.

    A base model's activations have a few huge channels and a large common mean, beside which a
    linear layer would take long to notice the rest.
    """

    shift: Tensor
    scale: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("shift", torch.zeros(width))
        self.register_buffer("scale", torch.ones(width))

    def fit(self, samples: Tensor, centre: bool = True) -> None:
        mean = samples.float().mean(0) * centre
        spread = (samples - mean).square().mean(0).sqrt()
        self.scale.copy_(1 / spread.clamp(min=max(0.1 * float(spread.median()), 1e-4)))
        self.shift.copy_(-mean * self.scale)

    @property
    def inline(self) -> Affine:
        """For another op to apply."""
        return Affine(self.scale, self.shift)

    def forward(self, x: Tensor) -> Tensor:
        return affine(x, self.inline)


class ScaledRope(nn.Module):
    """RoPE with the frequencies that transformers derives from a config's `rope_scaling`."""

    frequency_bits: Tensor

    def __init__(self, scaling: Mapping[str, Any], theta: float, head_size: int) -> None:
        from transformers import LlamaConfig

        super().__init__()
        if (kind := scaling.get("rope_type") if isinstance(scaling, dict) else None) not in SCALED:
            raise InputError(f"A head's rope_type may be {', '.join(SCALED)}, but not {kind!r}.")
        for key in scaling:
            if key.endswith(("factor", "embeddings")) and scaling[key] is not None:
                require_number(f"The rope's {key}", scaling[key])
        require_number("The rope's factor", scaling.get("factor"))
        with bad_checkpoint("The head's rope_scaling is not valid", RuntimeError):
            parameters: Any = {**scaling, "rope_theta": theta}
            context = scaling["factor"] * scaling.get("original_max_position_embeddings", 2048)
            config = LlamaConfig(
                head_dim=head_size, max_position_embeddings=int(context), rope_parameters=parameters
            )
            rope = rope_from_config(config, torch.get_default_device())
        if not (rope.frequencies.is_meta or (rope.frequencies * rope.gain).isfinite().all()):
            raise InputError(f"The head's rope_scaling {scaling} gives no finite frequencies.")
        self.gain = rope.gain
        # As integers, which follow the head to a device but not to half precision
        self.register_buffer("frequency_bits", rope.frequencies.view(torch.int32), persistent=False)

    def forward(self, x: Tensor, positions: Tensor, norm: Norm | None = None) -> Tensor:
        """x [B, N, heads, D], with each head normed and then rotated."""
        return Rope(self.frequency_bits.view(torch.float32), self.gain).apply(x, positions, norm)


def feature_layers(base: ModelSpec, given: list[int] | int | None, from_top: int) -> list[int]:
    """The base layers whose inputs a drafter reads: by default a low, a middle and a high one.

    A number asks for that many, evenly spaced from a low one to the last.
    """
    count = base.num_layers or 1
    if given is None:
        return [min(2, count - 1), count // 2, max(count - from_top, 0)]
    if isinstance(given, int):
        require_count("drafter.layers", given)
        spaced = torch.linspace(count - 1, min(2, count - 1), min(given, count), device="cpu")
        return sorted(set(spaced.round().int().tolist()))
    if not isinstance(given, list) or not given:
        raise InputError(
            f"drafter.layers must be a number, or a list such as [2,15,27], not {given!r}."
        )
    for layer in given:
        require_count("Each of drafter.layers", layer, least=0, most=count - 1)
    return given


def is_copy_of(table: Tensor, rows: Embed, device: torch.device) -> bool:
    """To within the rounding of half precision, in which either may have been stored."""
    chunks = torch.arange(len(table), device=device).split(4096)
    pairs = zip(table.split(4096), (rows(ids[None])[0] for ids in chunks), strict=True)
    return all(torch.allclose(own.to(base), base, 2**-7, 1e-7) for own, base in pairs)


def store_kv(
    keys: Tensor, values: Tensor, positions: Tensor, cache: KVCache | None, layer: int = 0
) -> Context:
    """Add keys and values [B, T, KV heads, D] of verified positions, and return all the text's."""
    if cache is None:
        return keys.transpose(1, 2), values.transpose(1, 2)
    ops.write_kv(keys, values, positions, cache.data[layer])
    return cache.data[layer, 0], cache.data[layer, 1]


def causal_span(positions: Tensor, cache: KVCache | None, window: int = WINDOW) -> State:
    """Two parts of a state: each position attends to the last `window` of its text, with itself."""
    if cache is not None:
        return ops.window_span(positions, window)
    end, first, *_ = KVSpan.causal(positions)
    return end, (end - window).maximum(first)  # type: ignore[arg-type]


def attention(
    q: Tensor, context: Context, span: Sequence[Tensor], own: Tensor | None = None
) -> Tensor:
    """Queries [B, N, heads, D] over the text, within their `causal_span`: [B, N, heads, D].

    `own` [B, N, M, 2, KV heads, D] gives each query M more keys and values, such as its ancestors'.
    """
    return ops.tree_attention(q, *context, KVSpan(*span), own)
