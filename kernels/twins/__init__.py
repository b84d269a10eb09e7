"""The PyTorch definition of each kernel. A CPU runs these."""
