"""Attention over a KV cache, for a tree, a prefill or packed sequences."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.modes import INVARIANT
from drafthead.kernels.structs import KVSpan


def tree_attention(
    q: Tensor, keys: Tensor, values: Tensor, span: KVSpan, extra_kv: Tensor | None = None
) -> Tensor:
    """q [B, N, heads, D] over keys and values [B, KV heads, S, D]. No query is fully masked.

    `extra_kv` [B, N, M, 2, KV heads, D] gives each query M keys and values of its own, such as
    those of the earlier draft steps.
    """
    if INVARIANT:
        return _invariant_attention(q, keys, values, span)
    end, first, recent, _ = span
    if q.is_cpu and end.numel() == 1 and first is recent is extra_kv is None:  # plain decoding
        text = keys[:, :, : int(end)], values[:, :, : int(end)]
        grouped = q.reshape(1, keys.shape[1], -1, q.shape[-1])  # so that a KV head is read once
        return F.scaled_dot_product_attention(grouped, *text).reshape(q.shape)
    used = keys.shape[2]
    if q.is_cpu:  # on a GPU, reading the length would synchronize and break graph capture
        used = int(end.max()) if recent is None else max(int(end.max()), int(recent.max()) + 1)
    slots = torch.arange(used, device=q.device)
    mask = slots < end[..., None]  # [B, N, S]
    if first is not None:
        mask &= slots >= first[..., None]
    if recent is not None:
        mask.scatter_(2, torch.where(recent < 0, recent[..., -1:], recent).long(), True)
    # Contiguous, because SDPA's GPU kernels fail on an unaligned query.
    q, keys, values = q.contiguous().transpose(1, 2), keys[:, :, :used], values[:, :, :used]
    if extra_kv is None:
        out = F.scaled_dot_product_attention(q, keys, values, mask[:, None], enable_gqa=True)
        return out.transpose(1, 2)
    q = q.unflatten(1, (keys.shape[1], -1)) * q.shape[-1] ** -0.5  # [B, KV heads, group, N, D]
    cached = torch.einsum("bhgnd,bhsd->bhgns", q, keys).masked_fill(~mask[:, None, None], -math.inf)
    extra = torch.einsum("bhgnd,bnmhd->bhgnm", q, extra_kv[:, :, :, 0])
    weights = torch.cat([cached, extra], dim=-1).float().softmax(-1).to(values.dtype)
    out = torch.einsum("bhgns,bhsd->bnhgd", weights[..., :used], values)
    out = out + torch.einsum("bhgnm,bnmhd->bnhgd", weights[..., used:], extra_kv[:, :, :, 1])
    return out.flatten(2, 3)


def _invariant_attention(q: Tensor, keys: Tensor, values: Tensor, span: KVSpan) -> Tensor:
    """One SDPA call for each query, over its keys in order, exactly as plain decoding makes it."""
    (end, first, recent, _), out = span, q.new_empty(q.shape)
    for b, n in itertools.product(*map(range, end.shape)):
        slots = torch.arange(0 if first is None else int(first[b, n]), int(end[b, n]))
        if recent is not None:
            slots = torch.cat([slots, recent[b, n][recent[b, n] >= 0].cpu()])
        qkv = q[b, n, None, :, None].clone(), keys[b, None, :, slots], values[b, None, :, slots]
        out[b, n] = F.scaled_dot_product_attention(*qkv, enable_gqa=True)[0, :, 0]
    return out
