"""GEMM and GEMV kernels: a main loop, a plan for each shape, and the linear epilogue."""
