"""The public building blocks of a drafter. On a GPU they run the fused kernels."""

from drafthead.drafters.layers import Linear, RMSNorm, SwiGLU, attention, causal_span, store_kv
from drafthead.kernels.ops import apply_rope
from drafthead.models.cache import KVCache

__all__ = [
    "KVCache",
    "Linear",
    "RMSNorm",
    "SwiGLU",
    "apply_rope",
    "attention",
    "causal_span",
    "store_kv",
]
