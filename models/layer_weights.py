"""How many of the layers' weights a pass reads, which with experts depends on its size."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")  # a config has one


class LayerWeights(NamedTuple):
    """In elements of the layers' matrices, so without the embedding and the output."""

    dense: int  # that every token multiplies by
    experts: int = 0  # of all routed experts
    share: float = 0.0  # of those, that one token chooses

    @classmethod
    def of(cls, shapes: Mapping[str, Sequence[int]], config: Any) -> "LayerWeights":
        """From a model's tensors. Those of a layer have its index in their names."""
        count = next(filter(None, (getattr(config, key, None) for key in EXPERT_COUNTS)), None)
        chosen = getattr(config, "num_experts_per_tok", None)
        share = chosen / count if isinstance(chosen, int) and isinstance(count, int) else 0.0
        dense = experts = 0
        for name, shape in shapes.items():
            parts = name.split(".")
            if len(shape) < 2 or not any(map(str.isdigit, parts)):
                continue
            if share and "experts" in parts:
                experts += math.prod(shape)
            else:
                dense += math.prod(shape)
        return cls(dense, experts, share)

    def read(self, tokens: int) -> float:
        """The expected number, if each token chooses its experts uniformly and independently."""
        return self.dense + self.experts * (1 - (1 - self.share) ** tokens)
