"""RMSNorm, computed in fp32."""

import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    gain = None if weight is None else weight.float()
    return F.rms_norm(x.float(), x.shape[-1:], gain, eps).to(x.dtype)


def fold_gain(matrix: Tensor, gain: Tensor) -> Tensor:
    """The matrix that, after a norm without a gain, does what `matrix` does after one with it."""
    return (matrix.float() * gain.float()).to(matrix.dtype)
