"""Tensor maps, through which Hopper's copy engine moves boxes of a tensor."""

from __future__ import annotations

import ctypes
import functools
from typing import NamedTuple

import torch
from cuda.bindings import driver as cuda

from flagline.kernels import driver

ALIGNMENT = 16  # of a tensor's first byte, and of each stride but the innermost
BOX_BYTES = 128  # the width of every box, and of its swizzle
TensorMap = ctypes.c_uint8 * 128


class Boxes(NamedTuple):
    """A tensor of three dimensions, innermost first, and the height of its boxes."""

    address: int
    item_bytes: int
    sizes: tuple[int, int, int]
    stride_bytes: tuple[int, int]
    box_rows: int


def is_mappable(x: torch.Tensor) -> bool:
    """The stride of a dimension of size 1 is never used."""
    outer = zip(x.shape[:-1], x.stride()[:-1], strict=True)
    strides = [stride * x.itemsize for size, stride in outer if size > 1]
    aligned = all(value % ALIGNMENT == 0 for value in (x.data_ptr(), *strides))
    return aligned and x.stride(-1) == 1 and 0 not in strides


def describe(x: torch.Tensor, box_rows: int) -> ctypes.Array[ctypes.c_uint8]:
    """For a mappable matrix, or stack of them, that is not empty."""
    matrices, rows, columns = (1, *x.shape)[-3:]
    whole_row = -(-columns * x.itemsize // ALIGNMENT) * ALIGNMENT
    row_bytes = x.stride(-2) * x.itemsize if rows > 1 else whole_row
    matrix_bytes = x.stride(0) * x.itemsize if matrices > 1 else rows * row_bytes
    sizes, strides = (columns, rows, matrices), (row_bytes, matrix_bytes)
    return encode(x.device, Boxes(x.data_ptr(), x.itemsize, sizes, strides, box_rows))


@functools.lru_cache(maxsize=4096)
def encode(device: torch.device, boxes: Boxes) -> ctypes.Array[ctypes.c_uint8]:
    """A map holds only these numbers, so it stays right when the memory is reused."""
    types = cuda.CUtensorMapDataType
    element = {1: types.CU_TENSOR_MAP_DATA_TYPE_UINT8, 2: types.CU_TENSOR_MAP_DATA_TYPE_UINT16}
    with driver.on_device(device.index):
        encoded = driver.call(
            "cuTensorMapEncodeTiled",
            element[boxes.item_bytes],
            3,
            boxes.address,
            [cuda.cuuint64_t(size) for size in boxes.sizes],
            [cuda.cuuint64_t(stride) for stride in boxes.stride_bytes],
            [cuda.cuuint32_t(side) for side in (BOX_BYTES // boxes.item_bytes, boxes.box_rows, 1)],
            [cuda.cuuint32_t(1) for _ in range(3)],
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    return TensorMap.from_buffer_copy(ctypes.string_at(encoded.getPtr(), ctypes.sizeof(TensorMap)))
