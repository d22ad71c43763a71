"""Each operator's results, not yet filled in: for its launcher, and as its fake implementation."""

from __future__ import annotations

import torch
from torch import Tensor

from flagline.kernels.quantize import formats
from flagline.kernels.quantize.formats import E4M3, tiles


def blockwise(x: Tensor, height: int, power_of_two: bool) -> tuple[Tensor, Tensor]:
    groups, rows, columns = x.shape
    shape: tuple[int, ...] = (groups, tiles(rows), tiles(columns))
    if height == 1:
        shape = (tiles(columns), formats.padded_rows(rows))
    return x.new_empty(x.shape, dtype=E4M3), x.new_empty(shape, dtype=torch.float32)


def mxfp8(
    x: Tensor, dtype: torch.dtype, rowwise: bool, columnwise: bool, swizzle: bool, dbias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    rows, columns = x.shape

    def direction(wanted: bool, down: bool) -> tuple[Tensor, Tensor]:
        shape = formats.mx_scale_shape(rows, columns, down)
        data = x.new_empty(x.shape if wanted else (0,), dtype=dtype)
        return data, x.new_empty(shape if wanted else (0,), dtype=torch.uint8)

    sums = x.new_empty(columns if dbias else 0)
    return *direction(rowwise, False), *direction(columnwise, True), sums


def fp8(
    x: Tensor, dtype: torch.dtype, scale: Tensor | None, dbias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    scale_inv, amax = (x.new_empty((), dtype=torch.float32) for _ in range(2))
    sums = x.new_empty(x.shape[1] if dbias else 0)
    return x.new_empty(x.shape, dtype=dtype), scale_inv, amax, sums


def reduce_dbias(partials: Tensor, dtype: torch.dtype) -> Tensor:
    return partials.new_empty(partials.shape[1], dtype=dtype)
