"""Attention over a KV cache, for a tree, a prompt or packed sequences."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.structs import Visible


def tree_attention(
    q: Tensor, keys: Tensor, values: Tensor, visible: Visible, own: Tensor | None = None
) -> Tensor:
    """q [B, N, heads, D] over keys and values [B, KV heads, S, D]. A query sees at least one.

    `own` [B, N, M, 2, KV heads, D] gives each query M more keys and values that only it sees.
    """
    end, first, mask = visible
    nodes = 0 if mask is None else mask.shape[-1]
    # Reading a length costs a CPU nothing, while on a GPU it would break a graph.
    used = min(int(end.max()) + nodes, keys.shape[2]) if q.is_cpu else keys.shape[2]
    slots = torch.arange(used, device=q.device)
    sees = slots < end[..., None]  # [B, N, S]
    if first is not None:
        sees &= slots >= first[..., None]
    if mask is not None:
        node = slots - end[..., None]
        sees |= (node >= 0) & (node < nodes) & mask.gather(-1, node.clamp(0, nodes - 1))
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
