"""The quantizers in plain PyTorch: the definition of every bit, and what CPU tensors run.

Each takes and returns what its operator in ops.py does. Divisors and dividends are tensors, because
torch may turn a division with a Python number into a product with a reciprocal, which rounds twice.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from flagline.kernels.quantize import formats
from flagline.kernels.quantize.formats import E4M3, LARGEST, MX_BLOCK, TILE, tiles

_NAN_BYTE = 0x7F  # in both formats, whatever the NaN's sign
_LEAST_AMAX = 1e-4
_MOST_SCALE = torch.finfo(torch.float32).max


def _cast(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Round to nearest even and saturate. torch's own cast may overflow to NaN or Inf."""
    codes = values.clamp(-LARGEST[dtype], LARGEST[dtype]).to(dtype).view(torch.uint8)
    return codes.masked_fill(values.isnan(), _NAN_BYTE).contiguous().view(dtype)


def _magnitudes(x: Tensor) -> Tensor:
    return x.abs().masked_fill(x.isnan(), 0)


def _pad_to_tiles(x: Tensor, height: int = TILE) -> Tensor:
    return pad(x.float(), (0, -x.shape[-1] % TILE, 0, -x.shape[-2] % height))


def _exponent_above(values: Tensor) -> Tensor:
    """The biased exponent of the next power of two, for values that are not negative or NaN."""
    return ((values.view(torch.int32) + 0x7FFFFF) >> 23).clamp(max=254)


def blockwise(x: Tensor, height: int, power_of_two: bool) -> tuple[Tensor, Tensor]:
    groups, rows, columns = x.shape
    padded = _pad_to_tiles(x, height)
    blocks = padded.reshape(groups, padded.shape[1] // height, height, tiles(columns), TILE)
    amax = _magnitudes(blocks).amax((2, 4)).clamp(min=_LEAST_AMAX)
    scale = amax / torch.full_like(amax, LARGEST[E4M3])
    if power_of_two:
        scale = formats.decode_e8m0(_exponent_above(scale))
    scaled = (blocks * scale.reciprocal()[:, :, None, :, None]).reshape(padded.shape)
    if height == 1:
        scale = pad(scale[0].t(), (0, formats.padded_rows(rows) - rows))
    return _cast(scaled[:, :rows, :columns], E4M3), scale.contiguous()


def _mx_direction(
    x: Tensor, dtype: torch.dtype, columnwise: bool, swizzle: bool
) -> tuple[Tensor, Tensor]:
    padded = _pad_to_tiles(x)
    height, width = formats.mx_scale_shape(x.shape[0], x.shape[1], columnwise)
    axis = 1 if columnwise else 2
    blocks = padded.reshape((height, MX_BLOCK, width) if columnwise else (height, width, MX_BLOCK))
    ratio = _magnitudes(blocks).amax(axis) * (1 / LARGEST[dtype])
    codes = _exponent_above(ratio).masked_fill(ratio <= 2.0**-127, 0)
    scaled = (blocks * formats.decode_e8m0(254 - codes).unsqueeze(axis)).reshape(padded.shape)
    scale = codes.to(torch.uint8).contiguous()
    if swizzle:
        scale = formats.swizzle_scales(scale, columnwise)
    return _cast(scaled[: x.shape[0], : x.shape[1]], dtype), scale


def mxfp8(
    x: Tensor, dtype: torch.dtype, rowwise: bool, columnwise: bool, swizzle: bool, dbias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    def direction(wanted: bool, down: bool) -> tuple[Tensor, Tensor]:
        if wanted:
            return _mx_direction(x, dtype, down, swizzle)
        return x.new_empty(0, dtype=dtype), x.new_empty(0, dtype=torch.uint8)

    return *direction(rowwise, False), *direction(columnwise, True), _dbias(x, dbias)


def fp8(
    x: Tensor, dtype: torch.dtype, scale: Tensor | None, dbias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    values = x.float()
    amax = _magnitudes(values).amax() if x.numel() else values.new_zeros(())
    if scale is None:
        scale = (torch.full_like(amax, LARGEST[dtype]) / amax).clamp(max=_MOST_SCALE)
        scale = scale.masked_fill((amax == 0) | (amax == math.inf), 1)
    return _cast(values * scale, dtype), scale.reciprocal(), amax, _dbias(x, dbias)


def _sum_rows_in_order(x: Tensor) -> Tensor:
    total = x.new_zeros((*x.shape[:-2], x.shape[-1]))
    for row in x.unbind(-2):
        total = total + row
    return total


def _dbias(x: Tensor, wanted: bool) -> Tensor:
    if not wanted:
        return x.new_empty(0)
    rows, columns = x.shape
    bands = pad(x.float(), (0, 0, 0, -rows % TILE)).reshape(tiles(rows), TILE, columns)
    return reduce_dbias(_sum_rows_in_order(bands), x.dtype)


def reduce_dbias(partials: Tensor, dtype: torch.dtype) -> Tensor:
    return _sum_rows_in_order(partials).to(dtype)
