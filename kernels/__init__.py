"""Device and native code with its launchers, and the compile cache.

The public functions are imported when first used, so that a job with only collectives, and
`import torch` itself through the backend's entry point, pay nothing for them.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "dequantize_blockwise",
    "dequantize_fp8",
    "dequantize_mxfp8",
    "gemm_fp8",
    "grouped_gemm_fp8",
    "pack_kv",
    "pick_split",
    "quantize_blockwise",
    "quantize_fp8",
    "quantize_mxfp8",
    "reduce_dbias",
    "sparse_decode",
]

if TYPE_CHECKING:
    from flagline.kernels.attention import pack_kv, pick_split, sparse_decode
    from flagline.kernels.gemm.api import gemm_fp8, grouped_gemm_fp8
    from flagline.kernels.quantize import (
        dequantize_blockwise,
        dequantize_fp8,
        dequantize_mxfp8,
        quantize_blockwise,
        quantize_fp8,
        quantize_mxfp8,
        reduce_dbias,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        for package in ("attention", "gemm.api", "quantize"):
            found = vars(importlib.import_module(f"{__name__}.{package}"))
            globals().update({public: found[public] for public in __all__ if public in found})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
