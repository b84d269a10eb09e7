"""Resuming from a checkpoint: the settings that must match, and the RNG state."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drafthead.errors import InputError
from drafthead.models.distributed import Processes

log = logging.getLogger(__name__)

MAY_CHANGE = ("train.max_steps", "train.max_seconds", "optimizer.lr", "optimizer.adamw_lr")
HASHED = {"model": "another base model", "data": "other data"}
# Older checkpoints lack these, and a tree or a head leaves its own out unless it is set.
IF_ABSENT = {
    "loss.anchors": None,
    "loss._target_": None,
    "optimizer._target_": None,
    "tree.min_confidence": None,
    "drafter.bigram_dropout": 0,
}
STEP_TOKENS = "train.batch_tokens * train.accumulate * processes"


def dotted(**groups: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{name}.{key}": group[key] for name, group in groups.items() for key in group}


def check_same(stored: Mapping[str, Any], current: Mapping[str, Any], folder: Path) -> None:
    """Refuse settings under which this would be another run."""
    current = json.loads(json.dumps(current))  # as a checkpoint holds them
    current |= {key: value for key, value in IF_ABSENT.items() if key not in current}
    stored = IF_ABSENT | dict(stored)
    changed = [key for key in current if key in stored and stored[key] != current[key]]
    changed.sort(key=lambda key: not key.endswith("._target_"))  # which also changes `kind`
    for key in changed:
        if key not in MAY_CHANGE:
            cause = HASHED.get(key) or f"{key}={_shown(stored[key])}, not {_shown(current[key])}"
            raise InputError(
                f"The run in {folder} was started with {cause}; resume it with the settings in "
                "its config.yaml, or start a new run from its head with init_head=."
            )
    for key in changed:
        log.warning("%s was %s, and is now %s.", key, _shown(stored[key]), _shown(current[key]))


def _shown(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def rng_states(device: torch.device, processes: Processes) -> dict[str, Tensor]:
    """Those of every rank, for dropout and `loss.anchors`."""
    own = {f"{processes.rank}/cpu": torch.get_rng_state()}
    if device.type == "cuda":
        own[f"{processes.rank}/cuda"] = torch.cuda.get_rng_state(device)
    return {name: state for states in processes.gather(own) for name, state in states.items()}


def restore_rng(states: Mapping[str, Tensor], device: torch.device, rank: int) -> None:
    if (state := states.get(f"{rank}/cpu")) is not None:
        torch.set_rng_state(state)
    if device.type == "cuda" and (state := states.get(f"{rank}/cuda")) is not None:
        torch.cuda.set_rng_state(state, device)
