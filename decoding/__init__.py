"""Tree-verification decoding."""
