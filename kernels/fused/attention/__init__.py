"""Flash attention for trees, prompts and packed sequences."""
