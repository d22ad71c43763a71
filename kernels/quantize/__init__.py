"""FP8 and MXFP8 quantizers, with the bias gradient fused in.

The CUDA kernels of this package have not run on a GPU, so it is not yet public.
CPU tensors go to the references in reference.py, whose bits the kernels are written to match.
"""

from flagline.kernels.quantize.api import quantize_blockwise as quantize_blockwise
from flagline.kernels.quantize.api import quantize_fp8 as quantize_fp8
from flagline.kernels.quantize.api import quantize_mxfp8 as quantize_mxfp8
from flagline.kernels.quantize.api import reduce_dbias as reduce_dbias
from flagline.kernels.quantize.dequantize import dequantize_blockwise as dequantize_blockwise
from flagline.kernels.quantize.dequantize import dequantize_fp8 as dequantize_fp8
from flagline.kernels.quantize.dequantize import dequantize_mxfp8 as dequantize_mxfp8
