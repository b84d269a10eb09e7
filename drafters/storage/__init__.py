"""Saving, loading and publishing heads."""
