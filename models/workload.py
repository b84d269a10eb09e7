"""What a forward pass launches and reads, from which `tree=auto` estimates its time."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from drafthead.models.base import BaseModel
from drafthead.models.cache import KVCache
from drafthead.models.layer_weights import LayerWeights

LAYER_LAUNCHES, EXPERT_LAUNCHES = 5, 3  # of a native layer, and what experts add to them
OTHER_LAUNCHES = 12  # the embedding, the masks, sampling and committing


@dataclass(frozen=True)
class Workload:
    """Sizes are in elements of the model's dtype."""

    launches: float  # with the fused kernels
    weights: LayerWeights
    output: float = 0  # of the LM head
    cached: float = 0  # keys and values of each token of the text
    group: float = 1  # query heads for each KV head
    quant: str | None = None  # of `weights`
    is_fused: bool = True
    state: float = 0  # bytes of each sequence's recurrent state

    @classmethod
    def of(cls, model: BaseModel) -> "Workload":
        spec, weights = model.spec, model.layer_weights
        layer = LAYER_LAUNCHES + EXPERT_LAUNCHES * bool(weights.experts)
        return cls(
            OTHER_LAUNCHES + layer * (spec.num_layers or 0),
            weights,
            model.output.weight.numel(),
            cached_per_token(model.new_cache, model.dtype),
            (spec.heads or 1) / (spec.kv_heads or 1),
            model.quant,
            is_fused=model.module is None,
            state=model.new_cache(1, 0).nbytes,
        )


def cached_per_token(new_cache: Callable[[int, int], object], dtype: torch.dtype) -> float:
    """By how many elements a cache grows with each slot, so a recurrent state does not count."""
    short, long = new_cache(1, 1), new_cache(1, 2)
    if not (isinstance(short, KVCache) and isinstance(long, KVCache)):  # a head may have none
        return 0
    return (long.nbytes - short.nbytes) / dtype.itemsize
