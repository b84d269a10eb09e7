"""GEMM and GEMV: a plan for each shape, the main loops, and the linear layer's epilogue.

In this folder the shape letters are BLAS's: x is [M, K], the weight [N, K] and the result [M, N].
"""
