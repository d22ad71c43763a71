"""The reduce-scatter kernels."""
