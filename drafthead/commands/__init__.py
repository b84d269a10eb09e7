"""The Hydra entry points. No other code knows Hydra."""
