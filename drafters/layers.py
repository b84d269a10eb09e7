"""Parts that several drafters are made of."""

import torch
from torch import Tensor, nn

from drafthead.drafters.base import State
from drafthead.errors import InputError, require_count
from drafthead.kernels import ops
from drafthead.kernels.linear import linear
from drafthead.kernels.structs import Visible
from drafthead.models.base import ModelSpec
from drafthead.models.cache import KVCache

Context = tuple[Tensor, Tensor]  # keys and values of the verified text, each [B, KV heads, S, D]


class Linear(nn.Linear):
    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__(inputs, outputs, bias)

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(width)), eps

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)

    def of_sum(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The norm of `x + residual`, and that sum."""
        return ops.add_rms_norm(x, residual, self.weight, self.eps)


class SwiGLU(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_up, self.down = Linear(width, 2 * inner), Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(ops.silu_mul(self.gate_up(x)))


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

    def forward(self, x: Tensor) -> Tensor:
        return torch.addcmul(self.shift.to(x.dtype), x, self.scale.to(x.dtype))


def feature_layers(base: ModelSpec, given: list[int] | None, from_top: int) -> list[int]:
    """The base layers whose inputs a drafter reads: by default a low, a middle and a high one."""
    count = base.num_layers or 1
    if given is None:
        return [min(2, count - 1), count // 2, max(count - from_top, 0)]
    if not isinstance(given, list) or not given:
        raise InputError(f"drafter.layers must be a list such as [2,15,27], not {given!r}.")
    for layer in given:
        require_count("Each of drafter.layers", layer, least=0, most=count - 1)
    return given


def remember(
    keys: Tensor, values: Tensor, positions: Tensor, cache: KVCache | None
) -> tuple[Context, State]:
    """Add keys and values [B, T, KV heads, D] of verified positions to what can be attended to.

    Returns the context, and for each position the (end, first) of the entries that it sees.
    """
    if cache is None:
        end, first, _ = Visible.causal(positions)
        return (keys.transpose(1, 2), values.transpose(1, 2)), (end, first)  # type: ignore[return-value]
    at = positions[:, None, :, None].expand(-1, keys.shape[2], -1, keys.shape[3])
    for held, new in zip(cache.data[0], (keys, values), strict=True):
        held.scatter_(2, at, new.transpose(1, 2))
    return (cache.data[0, 0], cache.data[0, 1]), (positions + 1, torch.zeros_like(positions))
