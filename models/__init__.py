"""Frozen base models: their interface and cache, the native families, the adapter and loading."""
