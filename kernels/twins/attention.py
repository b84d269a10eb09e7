"""Attention over a KV cache, for a tree, a prompt or packed sequences."""

import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.modes import INVARIANT
from drafthead.kernels.structs import KVSpan


def tree_attention(
    q: Tensor, keys: Tensor, values: Tensor, visible: KVSpan, own: Tensor | None = None
) -> Tensor:
    """q [B, N, heads, D] over keys and values [B, KV heads, S, D]. A query sees at least one.

    `own` [B, N, M, 2, KV heads, D] gives each query M more keys and values that only it sees.
    """
    if INVARIANT:
        return _one_by_one(q, keys, values, visible)
    end, first, recent = visible
    used = keys.shape[2]
    if q.is_cpu:  # reading a length costs a CPU nothing, while on a GPU it would break a graph
        used = int(end.max()) if recent is None else max(int(end.max()), int(recent.max()) + 1)
    slots = torch.arange(used, device=q.device)
    sees = slots < end[..., None]  # [B, N, S]
    if first is not None:
        sees &= slots >= first[..., None]
    if recent is not None:
        sees.scatter_(2, torch.where(recent < 0, recent[..., -1:], recent).long(), True)
    # Dense, because PyTorch's own GPU kernels fail on a query that is not aligned.
    q, keys, values = q.contiguous().transpose(1, 2), keys[:, :, :used], values[:, :, :used]
    if own is None:
        out = F.scaled_dot_product_attention(q, keys, values, sees[:, None], enable_gqa=True)
        return out.transpose(1, 2)
    q = q.unflatten(1, (keys.shape[1], -1)) * q.shape[-1] ** -0.5  # [B, KV heads, group, N, D]
    shared = torch.einsum("bhgnd,bhsd->bhgns", q, keys).masked_fill(~sees[:, None, None], -math.inf)
    private = torch.einsum("bhgnd,bnmhd->bhgnm", q, own[:, :, :, 0])
    weights = torch.cat([shared, private], dim=-1).float().softmax(-1).to(values.dtype)
    out = torch.einsum("bhgns,bhsd->bnhgd", weights[..., :used], values)
    out = out + torch.einsum("bhgnm,bnmhd->bnhgd", weights[..., used:], own[:, :, :, 1])
    return out.flatten(2, 3)


def _one_by_one(q: Tensor, keys: Tensor, values: Tensor, visible: KVSpan) -> Tensor:
    """Each query alone, over its own text in order: the very call that plain decoding makes."""
    (end, first, recent), out = visible, q.new_empty(q.shape)
    for b, n in itertools.product(*map(range, end.shape)):
        slots = torch.arange(0 if first is None else int(first[b, n]), int(end[b, n]))
        if recent is not None:
            slots = torch.cat([slots, recent[b, n][recent[b, n] >= 0].cpu()])
        own = q[b, n, None, :, None].clone(), keys[b, None, :, slots], values[b, None, :, slots]
        out[b, n] = F.scaled_dot_product_attention(*own, enable_gqa=True)[0, :, 0]
    return out
