"""The elementwise parts of block drafters' layers. S is a block's size."""

import torch
import torch.nn.functional as F
from torch import Tensor


def convolve(x: Tensor, base: Tensor, dynamic: Tensor, residual: Tensor | None = None) -> Tensor:
    """DFlash2's causal convolution along each block of x [B, R, S, H], plus any residual.

    A tap's weight is `base` [taps, H] plus `dynamic` [B, R, S, taps, groups of channels].
    """
    weights = (base.to(x.dtype).view(*dynamic.shape[3:], -1) + dynamic[..., None]).flatten(4)
    own, *earlier = weights.unbind(-2)
    out = x * own
    for tap, weight in enumerate(earlier, 1):
        out = out.addcmul(F.pad(x, (0, 0, tap, 0))[:, :, :-tap], weight)
    return out if residual is None else residual + out


def gated_message(x: Tensor, gate: Tensor, sent: Tensor) -> Tensor:
    """DSpine's `rms(x) * sigmoid(gate + g) * m`, for each of M predecessors: [..., M, E].

    x is [..., H], the gate [..., E], and `sent` [..., M, 2 * E] holds g and then m.
    """
    sent_gate, message = sent.chunk(2, dim=-1)
    norm = torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32)
    rms = (norm / x.shape[-1] ** 0.5).to(sent.dtype)[..., None, None]
    return rms * (gate[..., None, :] + sent_gate).sigmoid() * message
