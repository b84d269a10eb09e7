"""Base models that run on this package's kernels."""
