"""The elementwise parts of a decoder layer. Sums and products are taken in fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (normed * weight).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    total = x + residual
    return rms_norm(total, weight, eps), total


def silu_mul(gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(gate.float()) * up).to(gate.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on x [B, N, heads, D], pairing element i with i + D/2. cos and sin are [B, N, D/2]."""
    cos, sin = cos[:, :, None], sin[:, :, None]
    low, high = x.float().chunk(2, dim=-1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1).to(x.dtype)


def rope_and_cache(
    q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, cache: Tensor, lengths: Tensor
) -> Tensor:
    """Return the rotated q, and write node n's rotated k and its v to slot `lengths + n`.

    q, k and v are [B, N, heads, D]; `cache` is [2, B, KV heads, S, D], keys then values.
    """
    rows = torch.arange(q.shape[0], device=q.device)[:, None]
    slots = lengths[:, None] + torch.arange(q.shape[1], device=q.device)
    cache[0][rows, :, slots] = rotate(k, cos, sin)
    cache[1][rows, :, slots] = v
    return rotate(q, cos, sin)
