"""The all-gather kernels."""
