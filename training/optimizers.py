"""Optimizers and the learning-rate schedule."""

import math
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from drafthead.drafters.base import Drafter
from drafthead.errors import InputError, require_number

KINDS = ("adamw",)


@dataclass(frozen=True)
class OptimizerSettings:
    """See configs/optimizer/."""

    kind: str
    lr: float
    weight_decay: float
    warm_up: float
    clip: float

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"optimizer.kind must be {' or '.join(KINDS)}, not {self.kind!r}.")
        require_number("optimizer.lr", self.lr)
        require_number("optimizer.weight_decay", self.weight_decay, zero=True)
        require_number("optimizer.warm_up", self.warm_up, most=1, zero=True)
        require_number("optimizer.clip", self.clip)

    def rate(self, progress: float) -> float:
        """A linear warm-up times a cosine decay, for `progress` from 0 to 1."""
        warmth = min(progress / self.warm_up, 1) if self.warm_up else 1
        return self.lr * warmth * (1 + math.cos(math.pi * min(progress, 1))) / 2


def make_optimizer(head: Drafter, settings: OptimizerSettings, lr: torch.Tensor) -> Optimizer:
    """`lr` is a tensor that the caller fills, so that a captured step follows the schedule."""
    weights = [p for p in head.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in weights if p.ndim >= 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in weights if p.ndim < 2], "weight_decay": 0.0},
    ]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), fused=True, capturable=lr.is_cuda)
