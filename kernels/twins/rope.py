"""Rotary position embeddings. Element i of a head pairs with element i + D/2."""

import torch
from torch import Tensor


def frequencies(theta: float, size: int, device: torch.device) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32, device=device) / size)


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = cos[:, :, None], sin[:, :, None]
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def rotate(x: Tensor, positions: Tensor, theta: float, offset: int = 0) -> Tensor:
    """x [B, N, heads, D], turned to `positions + offset` [B, N]."""
    angles = (positions + offset)[..., None] * frequencies(theta, x.shape[-1], x.device)
    return _turn(x, angles.cos(), angles.sin())


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, lengths: Tensor
) -> Tensor:
    """Return the rotated q, and write node n's rotated k and its v to slot `lengths + n`.

    q, k and v are [B, N, heads, D], cos and sin [B, N, D/2], and `cache` [2, B, KV heads, S, D].
    """
    rows = torch.arange(q.shape[0], device=q.device)[:, None]
    slots = lengths[:, None] + torch.arange(q.shape[1], device=q.device)
    cache[0][rows, :, slots] = _turn(k, cos, sin)
    cache[1][rows, :, slots] = v
    return _turn(q, cos, sin)
