"""Benchmarks, metrics and result tables."""
