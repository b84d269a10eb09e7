"""A short causal convolution for each channel, over a text or along the paths of a tree.

Its state is `window` [B, W, C], a ring of the latest inputs: that of position p is in row p % W.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def causal_conv(
    x: Tensor,
    taps: Tensor,
    window: Tensor,
    lengths: Tensor,
    positions: Tensor,
    recent: Tensor | None,
    out: Tensor,
) -> None:
    """Write to `out` the SiLU of x [B, N, C] convolved with `taps` [W, C], the oldest first.

    x follows `lengths` cached tokens. A tree has the `recent` of its `KVSpan`, and a text None.
    """
    width, (batch, nodes) = len(taps), positions.shape
    back = torch.arange(1 - width, 1, device=x.device)
    if recent is None:
        rows = (torch.arange(nodes, device=x.device)[:, None] + back).expand(batch, -1, -1)
    else:
        rows = recent[..., -width:] - lengths[:, None, None]
    rows = torch.where(rows < 0, (positions[..., None] + back) % width, rows + width)
    history, seqs = torch.cat([window, x], dim=1), torch.arange(batch, device=x.device)[:, None]
    total = torch.zeros_like(x, dtype=torch.float32)
    for tap, weight in enumerate(taps.float()):
        exists = (positions + back[tap] >= 0)[..., None]
        total.addcmul_(history[seqs, rows[..., tap]].where(exists, 0), weight)
    out.copy_(F.silu(total))


def commit_conv(
    window: Tensor, x: Tensor, ends: Tensor, counts: Tensor, path: Tensor | None = None
) -> None:
    """Put x's first `counts` [B] tokens, or those of `path` [B, P], at the positions before `ends`.

    `window` and x have a leading axis for the layers.
    """
    width = window.shape[2]
    back = (ends[:, None] - 1 - torch.arange(width, device=x.device)) % width
    steps = counts[:, None] - 1 - back  # [B, W]: which token each row of the ring gets, if any
    rows = steps.clamp(min=0) if path is None else path.gather(1, steps.clamp(min=0))
    new = x.take_along_dim(rows[None, ..., None], 2)
    window.copy_(new.where((steps >= 0)[..., None], window))
