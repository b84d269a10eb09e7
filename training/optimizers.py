"""Optimizers and the learning-rate schedule."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from drafthead.drafters.base import Drafter
from drafthead.errors import InputError, require_number
from drafthead.training.muon import Muon

KINDS = ("adamw", "muon")


@dataclass(frozen=True)
class OptimizerSettings:
    """See configs/optimizer/."""

    kind: str
    lr: float
    weight_decay: float
    warm_up: float
    clip: float
    adamw_lr: float | None = None

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise InputError(f"optimizer.kind must be {' or '.join(KINDS)}, not {self.kind!r}.")
        require_number("optimizer.lr", self.lr)
        require_number("optimizer.weight_decay", self.weight_decay, zero=True)
        require_number("optimizer.warm_up", self.warm_up, most=1, zero=True)
        require_number("optimizer.clip", self.clip)
        if self.adamw_lr is not None:
            require_number("optimizer.adamw_lr", self.adamw_lr)

    def learning_rates(self, progress: float) -> tuple[float, float]:
        """Muon's and AdamW's: a linear warm-up times a linear decay, for `progress` from 0 to 1."""
        warm_up = min(progress / self.warm_up, 1) if self.warm_up else 1
        factor = warm_up * max(1 - progress, 0)
        adamw_lr = self.adamw_lr if self.kind == "muon" and self.adamw_lr else self.lr
        return self.lr * factor, adamw_lr * factor


def make_optimizers(
    head: Drafter, depth: int, settings: OptimizerSettings, lrs: Sequence[torch.Tensor]
) -> list[Optimizer]:
    """The `lrs` are tensors that the caller updates, so a captured step follows the schedule.

    Muon takes the inner matrices, and leaves the output matrices and all vectors to AdamW.
    """
    muon_lr, lr = lrs
    weights = [p for p in head.parameters() if p.requires_grad]
    outputs = {head.output(d) for d in range(depth)}
    inner = [p for p in weights if settings.kind == "muon" and p.ndim == 2 and p not in outputs]
    rest = [p for p in weights if p not in set(inner)]
    groups = [
        {"params": [p for p in rest if p.ndim >= 2], "weight_decay": settings.weight_decay},
        {"params": [p for p in rest if p.ndim < 2], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), fused=True, capturable=lr.is_cuda)
    return [adamw, Muon(inner, muon_lr, settings.weight_decay)] if inner else [adamw]
