"""The grouped FP8 GEMM with block scales, for sm_90a."""
