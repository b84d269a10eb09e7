"""Moving a head's vectors: choosing nodes, joining two vectors, and filling its cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from drafthead.kernels.structs import Affine, Norm
from drafthead.kernels.twins.norm import rms_norm


def gather_nodes(
    parts: tuple[Tensor, ...], nodes: Tensor, out: tuple[Tensor, ...] | None = None
) -> tuple[Tensor, ...]:
    """Of each part [B, N, ...], the nodes [B, M]. Any `out` is contiguous, and no part itself."""
    taken = tuple(
        part.gather(
            1, nodes.view(*nodes.shape, *[1] * (part.ndim - 2)).expand(-1, -1, *part.shape[2:])
        )
        for part in parts
    )
    return taken if out is None else tuple(map(Tensor.copy_, out, taken))


def affine(x: Tensor, by: Affine) -> Tensor:
    return torch.addcmul(by.shift.to(x.dtype), x, by.scale.to(x.dtype))


def scaled(
    x: Tensor, by: Norm | Affine | None, norm: Callable[[Tensor, Tensor | None, float], Tensor]
) -> Tensor:
    """`norm` is RMSNorm's twin or its kernel."""
    if by is None:
        return x
    return affine(x, by) if isinstance(by, Affine) else norm(x, by.weight, by.eps)


def norm_concat(
    a: Tensor, b: Tensor, a_by: Norm | Affine | None = None, b_by: Norm | Affine | None = None
) -> Tensor:
    """a and b [B, N, ...] side by side along their last axis, each normed or scaled first."""
    return torch.cat([scaled(a, a_by, rms_norm), scaled(b, b_by, rms_norm)], dim=-1)


def write_kv(keys: Tensor, values: Tensor, slots: Tensor, cache: Tensor) -> None:
    """Write keys and values [B, T, heads, D] to `slots` [B, T] of a cache [2, B, heads, S, D]."""
    at = slots[:, None, :, None].expand(-1, keys.shape[2], -1, keys.shape[3])
    for held, new in zip(cache, (keys, values), strict=True):
        held.scatter_(2, at, new.transpose(1, 2))


def window_span(positions: Tensor, reach: int) -> tuple[Tensor, Tensor]:
    """The `end` and `first` with which each position sees the last `reach` slots up to its own."""
    return positions + 1, (positions + 1 - reach).clamp(min=0)
