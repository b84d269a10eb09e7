"""Each kernel's twin: its reference implementation in PyTorch, which runs where Triton does not."""
