"""A mixer's output gate."""

import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels.structs import Norm
from drafthead.kernels.twins.norm import rms_norm


def gate_heads(x: Tensor, gate: Tensor, norm: Norm | None = None) -> Tensor:
    """`x * sigmoid(gate)`, or with a norm of each head, `norm(x) * silu(gate)`.

    x is [B, N, heads, D]. The gate and the result are [B, N, heads * D].
    """
    if norm is None:
        return (x.flatten(2) * gate.float().sigmoid()).to(x.dtype)
    return (rms_norm(x.float(), norm.weight, norm.eps).flatten(2) * F.silu(gate.float())).to(
        x.dtype
    )
