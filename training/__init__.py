"""Training a head against a frozen base model."""
