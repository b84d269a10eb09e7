"""How the kernels are launched: the GPU's limits, PDL, and parallel compilation."""
