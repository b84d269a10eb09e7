"""Base models that run on this package's kernels. Start at families.py, then model.py."""
