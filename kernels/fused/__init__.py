"""Triton kernels. Each has the module name, function name and signature of its twin."""
