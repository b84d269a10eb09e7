"""Frozen base models: loading, the native runners, the transformers adapter and the KV cache."""
