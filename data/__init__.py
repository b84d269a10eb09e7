"""Conversations, their tokens and self-distillation."""
