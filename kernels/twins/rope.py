"""Rotary position embeddings. Element i of a head pairs with element i + D/2."""

import torch
from torch import Tensor

from drafthead.kernels.quantization import Weight
from drafthead.kernels.structs import Norm
from drafthead.kernels.twins.gemm import linear
from drafthead.kernels.twins.norm import rms_norm


def frequencies(theta: float, size: int, device: torch.device) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32, device=device) / size)


def rope_cos_sin(
    positions: Tensor, frequencies: Tensor, gain: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The cosines and sines [B, N, D/2] of positions [B, N], times `gain`."""
    turned = positions[..., None] * frequencies
    return turned.cos() * gain, turned.sin() * gain


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    low, high = x.float().chunk(2, dim=-1)
    turned = (low * cos).addcmul(high, sin, value=-1), (high * cos).addcmul(low, sin)
    return torch.cat(turned, dim=-1).to(x.dtype)


def apply_rope(
    x: Tensor, positions: Tensor, theta: float, offset: int = 0, norm: Norm | None = None
) -> Tensor:
    """x [B, N, heads, D], with each head normed, and turned to `positions + offset` [B, N]."""
    turned = rope_cos_sin(positions + offset, frequencies(theta, x.shape[-1], x.device))
    return _turn(x if norm is None else rms_norm(x, norm.weight, norm.eps), *turned)


def qkv_rope_cache(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    angles: tuple[Tensor, Tensor],
    cache: Tensor,
    lengths: Tensor,
) -> Tensor:
    """Project x [B, N, H] to q, k and v, and return the rotated q [B, N, heads, D].

    Node n's rotated k and its v go to slot `lengths + n` of `cache` [2, B, KV heads, S, D].
    `angles` are the cosines and sines, [B, N, D/2].
    """
    kv_heads, size = cache.shape[2], cache.shape[4]
    qkv = linear(x, weight, bias, norm=norm).unflatten(-1, (-1, size))
    qk = qkv[:, :, :-kv_heads]
    qk.copy_(_turn(qk, *angles))
    rows = torch.arange(x.shape[0], device=x.device)[:, None]
    slots = lengths[:, None] + torch.arange(x.shape[1], device=x.device)
    cache[:, rows, :, slots] = qkv[:, :, -2 * kv_heads :].unflatten(2, (2, kv_heads))
    return qk[:, :, :-kv_heads]
