"""Rotary position embeddings (RoPE), NeoX style: element i of a head pairs with i + D/2."""

import torch
from torch import Tensor

from drafthead.kernels.quantization import Weight
from drafthead.kernels.structs import Norm
from drafthead.kernels.twins.gemm import linear
from drafthead.kernels.twins.norm import rms_norm


def frequencies(theta: float, head_dim: int, device: torch.device) -> Tensor:
    dims = torch.arange(0, head_dim, 2, dtype=torch.float32, device=device)
    return 1.0 / theta ** (dims / head_dim)


def rope_cos_sin(
    positions: Tensor, frequencies: Tensor, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The cosines and sines [B, N, D/2] of positions [B, N], times `scale`."""
    angles = positions[..., None] * frequencies
    return angles.cos() * scale, angles.sin() * scale


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    cos, sin = cos.unsqueeze(2), sin.unsqueeze(2)
    x1, x2 = x.float().chunk(2, dim=-1)
    rotated = (x1 * cos).addcmul(x2, sin, value=-1), (x2 * cos).addcmul(x1, sin)
    return torch.cat(rotated, dim=-1).to(x.dtype)


def apply_rope(
    x: Tensor, positions: Tensor, theta: float, offset: int = 0, norm: Norm | None = None
) -> Tensor:
    """Apply RoPE at `positions + offset` [B, N] to x [B, N, heads, D], after any per-head norm."""
    cos_sin = rope_cos_sin(positions + offset, frequencies(theta, x.shape[-1], x.device))
    return _rotate(x if norm is None else rms_norm(x, norm.weight, norm.eps), *cos_sin)


def qkv_rope_cache(
    x: Tensor,
    weight: Weight,
    bias: Tensor | None,
    norm: Norm | None,
    cos_sin: tuple[Tensor, Tensor],
    cache: Tensor,
    lengths: Tensor,
    qk_norms: tuple[Norm, Norm] | None = None,
) -> Tensor:
    """Project x [B, N, H] to q, k and v, and return the rotated q [B, N, heads, D].

    Node n's rotated k and its v go to slot `lengths + n` of `cache` [2, B, KV heads, S, D]. The
    weight may have no rows for q. `cos_sin` is the result of `rope_cos_sin`. `qk_norms` apply to
    each head of q and of k, before RoPE. They have gains and one eps, and need a D that is a power
    of two.
    """
    qkv = linear(x, weight, bias, norm=norm).unflatten(-1, (-1, 2 * cos_sin[0].shape[-1]))
    kv_heads = cache.shape[2]
    heads = qkv.shape[2] - 2 * kv_heads
    qk = qkv[:, :, : heads + kv_heads]
    if qk_norms:
        parts = zip(qk.split([heads, kv_heads], dim=2), qk_norms, strict=True)
        qk.copy_(torch.cat([rms_norm(part, n.weight, n.eps) for part, n in parts], dim=2))
    qk.copy_(_rotate(qk, *cos_sin))
    seqs = torch.arange(x.shape[0], device=x.device)[:, None]
    slots = lengths[:, None] + torch.arange(x.shape[1], device=x.device)
    cache[:, seqs, :, slots] = qkv[:, :, heads:].unflatten(2, (2, kv_heads))
    return qk[:, :, :heads]
