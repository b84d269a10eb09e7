"""Prefill: in chunks, ahead of the batch for bulk generation, and after a cached prefix."""
