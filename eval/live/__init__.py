"""Benchmarks that decode for real, timed beside their baselines."""
