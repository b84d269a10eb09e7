"""A mixture of experts: its routing, GEMVs for one token, and grouped GEMMs for more."""
