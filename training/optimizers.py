"""Optimizers and the learning-rate schedule."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer

from drafthead.classes import construct, import_class
from drafthead.drafters.base import Drafter
from drafthead.errors import InputError, first_line, require_number
from drafthead.training.muon import Muon

KINDS = ("adamw", "muon")


@dataclass(frozen=True)
class OptimizerSettings:
    """See configs/optimizer/. A `_target_` takes the place of `kind`, and gets the `options`."""

    kind: str | None
    lr: float
    weight_decay: float
    warm_up: float
    clip: float
    adamw_lr: float | None = None
    _target_: str | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self._target_ is None and self.kind not in KINDS:
            raise InputError(f"optimizer.kind must be {' or '.join(KINDS)}, not {self.kind!r}.")
        require_number("optimizer.lr", self.lr)
        require_number("optimizer.weight_decay", self.weight_decay, zero=True)
        require_number("optimizer.warm_up", self.warm_up, most=1, zero=True)
        require_number("optimizer.clip", self.clip)
        if self.adamw_lr is not None:
            require_number("optimizer.adamw_lr", self.adamw_lr)
        if self._target_ is not None:  # so that a mistake shows before the data is made
            weights = [torch.nn.Parameter(torch.zeros(shape)) for shape in ((2, 2), (2,))]
            try:
                _from_target(self, weights)
            except InputError:
                raise
            except ValueError as error:  # how PyTorch's optimizers refuse an option or a weight
                raise InputError(
                    f"{self._target_} cannot train a head: {first_line(error)}."
                ) from error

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

    Muon takes the inner matrices, and leaves the vocabulary's and all vectors to AdamW.
    """
    muon_lr, lr = lrs
    weights = [p for p in head.parameters() if p.requires_grad]
    if settings._target_ is not None:
        return [_from_target(settings, weights)]
    outputs = head.vocabulary_weights(depth)
    inner = [p for p in weights if settings.kind == "muon" and p.ndim == 2 and p not in outputs]
    groups = _groups([p for p in weights if p not in set(inner)], settings.weight_decay)
    adamw = torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), fused=True, capturable=lr.is_cuda)
    return [adamw, Muon(inner, muon_lr, settings.weight_decay)] if inner else [adamw]


def _groups(weights: Sequence[torch.Tensor], weight_decay: float) -> list[dict[str, Any]]:
    return [
        {"params": [p for p in weights if p.ndim >= 2], "weight_decay": weight_decay},
        {"params": [p for p in weights if p.ndim < 2], "weight_decay": 0.0},
    ]


def _from_target(settings: OptimizerSettings, weights: Sequence[torch.Tensor]) -> Optimizer:
    cls = import_class(str(settings._target_), Optimizer, "PyTorch optimizer")
    groups = [group for group in _groups(weights, settings.weight_decay) if group["params"]]
    return construct(cls, "optimizer", {"lr": settings.lr, **settings.options}, groups)


def flatten_state(optimizer: Optimizer) -> dict[str, torch.Tensor]:
    """Any optimizer's `state_dict` for a checkpoint: its tensors, and the rest as JSON."""
    tensors: dict[str, torch.Tensor] = {}

    def store(value: object) -> dict[str, str]:
        if not isinstance(value, torch.Tensor):
            raise InputError(
                f"{type(optimizer).__name__} has a {type(value).__name__} in its state, and a "
                "checkpoint holds only tensors and JSON values."
            )
        tensors[name := str(len(tensors))] = value
        return {"$tensor": name}

    text = json.dumps(optimizer.state_dict(), default=store)
    return tensors | {"state_dict": torch.tensor(list(text.encode()), dtype=torch.uint8)}


def load_flattened_state(optimizer: Optimizer, tensors: Mapping[str, torch.Tensor]) -> None:
    stored = json.loads(
        tensors["state_dict"].numpy().tobytes(),
        object_hook=lambda found: tensors[found["$tensor"]] if "$tensor" in found else found,
    )
    state = {int(key) if key.isdigit() else key: value for key, value in stored["state"].items()}
    optimizer.load_state_dict(stored | {"state": state})
