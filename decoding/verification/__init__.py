"""Acceptance rules, and the trees that they are given."""
