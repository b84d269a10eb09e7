"""Any other base model, run by transformers' own code."""
