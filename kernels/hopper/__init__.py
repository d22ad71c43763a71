"""What the sm_90a kernels share: PTX wrappers, stages, tensor maps and stmatrix schedules."""
