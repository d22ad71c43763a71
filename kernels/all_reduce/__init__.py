"""The all-reduce kernels."""
