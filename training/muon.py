"""Muon (Jordan et al., 2024), with a learning rate that a captured step can change.

torch.optim.Muon reads its learning rate on the host, which a CUDA graph would freeze.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

QUINTIC = (3.4445, -4.7750, 2.0315)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Five Newton-Schulz steps, which bring every singular value near 1.

    They avoid `addmm`: on a GPU that processes share, cuBLAS's kernel for it can fault. See
    docs/limits.md.
    """
    tall, (a, b, c) = matrix.shape[0] > matrix.shape[1], QUINTIC
    x = matrix / matrix.norm().clamp(min=1e-12)
    x = (x.T if tall else x).to(torch.bfloat16 if matrix.is_cuda else torch.float32)
    for _ in range(5):
        gram = x @ x.T
        x = ((gram @ gram).mul_(c).add_(gram, alpha=b) @ x).add_(x, alpha=a)
    return x.T if tall else x


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], lr: Tensor, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay, "momentum": 0.95})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, momentum = group["lr"], group["momentum"]
            decay = 1 - lr * group["weight_decay"]
            for weight in (w for w in group["params"] if w.grad is not None):
                if not (state := self.state[weight]):
                    state["average"] = torch.zeros_like(weight)
                state["average"].lerp_(weight.grad, 1 - momentum)
                update = orthogonalize(weight.grad.lerp(state["average"], momentum))  # Nesterov
                # This gives the update about the size of AdamW's, so that one LR serves both.
                weight.mul_(decay).addcmul_(update, lr, value=-0.2 * math.sqrt(max(weight.shape)))
