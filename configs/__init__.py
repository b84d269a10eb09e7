"""Hydra configuration of the train and eval commands."""
