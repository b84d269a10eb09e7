"""Attention over a KV cache, for a tree, a prompt or packed sequences."""

import torch
import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.structs import Visible


def tree_attention(q: Tensor, keys: Tensor, values: Tensor, visible: Visible) -> Tensor:
    """q [B, N, heads, D] over keys and values [B, KV heads, S, D]. A query sees at least one."""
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
    out = F.scaled_dot_product_attention(
        q.transpose(1, 2), keys[:, :, :used], values[:, :, :used], sees[:, None], enable_gqa=True
    )
    return out.transpose(1, 2)
