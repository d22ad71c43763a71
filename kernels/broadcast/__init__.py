"""The broadcast kernels."""
