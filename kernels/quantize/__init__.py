"""FP8 and MXFP8 quantizers, with the bias gradient fused in.

reference.py defines every bit and is what CPU tensors run. CUDA tensors take the kernels.
"""

from flagline.kernels.quantize.api import quantize_blockwise as quantize_blockwise
from flagline.kernels.quantize.api import quantize_fp8 as quantize_fp8
from flagline.kernels.quantize.api import quantize_mxfp8 as quantize_mxfp8
from flagline.kernels.quantize.api import reduce_dbias as reduce_dbias
from flagline.kernels.quantize.dequantize import dequantize_blockwise as dequantize_blockwise
from flagline.kernels.quantize.dequantize import dequantize_fp8 as dequantize_fp8
from flagline.kernels.quantize.dequantize import dequantize_mxfp8 as dequantize_mxfp8
