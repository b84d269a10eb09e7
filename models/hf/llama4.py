"""Llama 4's attention temperature, by each token's position."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor


def tuned_layers(body: Any) -> list[Any]:
    """The attention layers that scale their queries. They have neither RoPE nor QK norms."""
    tuned = (part for part in body.modules() if getattr(part, "attn_temperature_tuning", False))
    return [attention for attention in tuned if not attention.use_rope]


@contextmanager
def temperature_at(positions: Tensor, layers: Sequence[Any]) -> Iterator[None]:
    """transformers goes by the order of the tokens, which is wrong in a tree or a ragged batch."""

    def scaled(attention: Any, _linear: Any, _inputs: Any, queries: Tensor) -> Tensor:
        steps = ((positions.to(queries.device).float() + 1) / attention.floor_scale).floor()
        return (queries * (steps.log1p() * attention.attn_scale + 1)[..., None]).to(queries.dtype)

    hooks = [each.q_proj.register_forward_hook(partial(scaled, each)) for each in layers]
    for attention in layers:
        attention.attn_temperature_tuning = False
    try:
        yield
    finally:
        for attention, hook in zip(layers, hooks, strict=True):
            attention.attn_temperature_tuning = True
            hook.remove()
