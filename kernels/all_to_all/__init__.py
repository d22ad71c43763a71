"""The all-to-all kernels."""
