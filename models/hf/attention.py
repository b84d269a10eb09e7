"""Our attention kernel as an attention backend of transformers, in place of its sdpa.

It reads only the cache slots in use, and needs no mask, whose size is quadratic in a packed row.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from transformers import AttentionInterface

from drafthead.errors import InputError
from drafthead.kernels import ops
from drafthead.kernels.structs import KVSpan

BACKEND = "drafthead"
MAX_HEAD_SIZE = 256
SCORE_OPTIONS = ("position_bias", "softcap", "s_aux")  # which the kernel lacks


def span_as_mask(span: KVSpan, slots: int, like: Tensor) -> Tensor:
    """A stand-in for the mask [B, 1, N, slots], which carries `span` through the model's code."""
    mask: Any = like.new_zeros(()).expand(len(span.end), 1, span.end.shape[1], slots)
    mask.kv_span = span
    return mask


def _attention(
    module: Any, q: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """From q [B, heads, N, D] to [B, N, heads, D]."""
    span, size = getattr(attention_mask, "kv_span", None), q.shape[-1]
    is_plain = keys.shape == values.shape and all(options.get(key) is None for key in SCORE_OPTIONS)
    if span is None or size > MAX_HEAD_SIZE or not is_plain:
        raise InputError(f"{type(module).__name__} needs more than the attention kernel does.")
    if abs((scale := (options.get("scaling") or size**-0.5) * size**0.5) - 1) > 1e-6:
        q = q * scale
    return ops.tree_attention(q.transpose(1, 2), keys, values, span).contiguous(), None


AttentionInterface.register(BACKEND, _attention)


@contextmanager
def using_kernel(config: Any) -> Iterator[None]:
    """Only for one pass, since the user may hold the model."""
    before, config._attn_implementation = config._attn_implementation, BACKEND
    try:
        yield
    finally:
        config._attn_implementation = before
