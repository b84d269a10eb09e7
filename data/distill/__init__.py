"""Self-distillation: the base model writes its own training data."""
