"""FlashAttention for trees, prefill and packed sequences."""
