"""A linear layer fused with the norm before it, or with the residual add after it."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from drafthead.kernels import ops
from drafthead.kernels.quantization import Weight
from drafthead.kernels.structs import Norm
from drafthead.models.native.layer import Residual


@dataclass(frozen=True)
class RMSNorm:
    gain: Tensor | None  # None if it is folded into the matrix that follows
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.gain, self.eps)

    def gemm_input(self, stream: Residual) -> tuple[Tensor, Norm | None]:
        """The next GEMM's input, and the norm that it has yet to apply."""
        return stream.x, Norm(self.gain, self.eps, stream.squares)


@dataclass(frozen=True)
class LayerNorm:
    gain: Tensor
    bias: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], self.gain, self.bias, self.eps)

    def gemm_input(self, stream: Residual) -> tuple[Tensor, Norm | None]:
        return self(stream.x), None


@dataclass(frozen=True)
class InputLinear:
    """A block's first GEMM, with its pre-norm."""

    weight: Weight
    bias: Tensor | None
    norm: RMSNorm | LayerNorm

    def __call__(
        self, stream: Residual, activation: str | None = None, out: Tensor | None = None
    ) -> Tensor:
        x, norm = self.norm.gemm_input(stream)
        return ops.linear(x, self.weight, self.bias, norm=norm, activation=activation, out=out)


@dataclass(frozen=True)
class OutputLinear:
    """A block's last GEMM, with the residual add."""

    weight: Weight
    bias: Tensor | None
    sums_squares: bool  # in its epilogue, for the next block's RMSNorm

    def __call__(self, x: Tensor, residual: Tensor) -> Residual:
        if self.sums_squares:
            return Residual(*ops.add_linear(x, self.weight, self.bias, residual))
        return Residual(ops.linear(x, self.weight, self.bias, residual=residual))
