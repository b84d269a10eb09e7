"""Drafters, one module each, with their interface and storage."""
