"""Acceptance without decoding, scored on text that the base model wrote."""
