"""RMSNorm, computed in fp32."""

import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    gain = None if weight is None else weight.float()
    return F.rms_norm(x.float(), x.shape[-1:], gain, eps).to(x.dtype)


def fold_gain(matrix: Tensor, gain: Tensor) -> Tensor:
    """Fold an RMSNorm's gain into the weight matrix that follows the norm."""
    return (matrix.float() * gain.float()).to(matrix.dtype)
