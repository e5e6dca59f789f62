"""The CUDA back end: torch's matmul, Triton kernels between, and a graph for each size of step."""
