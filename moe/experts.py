"""The experts' two GEMMs, on rows that are already FP8 and in order of expert."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from flagline.kernels.gemm import ops
from flagline.kernels.quantize.api import quantize_blockwise
from flagline.kernels.quantize.formats import padded_rows, tiles
from flagline.moe.weights import Packed


class Rows(NamedTuple):
    data: Tensor
    scale: Tensor
    offsets: Tensor | None
    expected: int  # a guess at offsets[-1], which picks the GEMM's form


def fc1(weights: Packed, rows: Rows, early: bool) -> Rows:
    """silu(gate(x)) * up(x) in FP8. The host cannot know how many rows count, so all get room."""
    count, width = len(rows.data), weights.down.shape[2]
    data = rows.data.new_empty((count, width))
    scale = rows.scale.new_empty((tiles(width), padded_rows(count))).t()[:count]
    if count and len(weights.down):
        ops.gemm_swiglu(
            rows.data,
            rows.scale,
            weights.gate_up,
            weights.gate_up_scale,
            rows.offsets,
            data,
            scale,
            rows.expected,
            early,
        )
    return rows._replace(data=data, scale=scale)


def fc2(weights: Packed, rows: Rows, out: Tensor, early: bool) -> None:
    if len(out) and len(weights.down):
        data, scale, offsets, expected = rows
        ops.gemm(data, scale, weights.down, weights.down_scale, offsets, out, expected, early)


def shared_expert(weights: Packed, x: Tensor, early: bool) -> Tensor:
    out = x.new_empty(x.shape, dtype=torch.bfloat16)
    rows = Rows(*quantize_blockwise(x), None, len(x))
    fc2(weights, fc1(weights, rows, early), out, early)
    return out
