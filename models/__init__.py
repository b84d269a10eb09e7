"""Frozen base models: loading, the native runner and the KV cache."""
