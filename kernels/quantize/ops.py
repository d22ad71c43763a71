"""The torch.library operators, which torch.compile keeps whole.

The dispatcher sends CPU tensors to the reference and CUDA tensors to the kernel, with no way from
one to the other. Arguments have been checked, and a result that was not asked for is empty.

blockwise takes [groups, rows, columns], with one group if the block's height is 1; its scales are
then transposed and padded. The others take [rows, columns], and a scale with no dimensions.
"""

from __future__ import annotations

from typing import Any

import torch

from flagline.kernels.quantize import launchers, outputs, reference


def _define(name: str, arguments: str, results: int) -> Any:
    qualified = f"flagline::{name}"
    schema = f"({arguments}) -> ({', '.join(['Tensor'] * results)})"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(qualified, "cpu", getattr(reference, name))
    torch.library.impl(qualified, "cuda", getattr(launchers, name))
    torch.library.register_fake(qualified, getattr(outputs, name))
    return getattr(torch.ops.flagline, name).default


blockwise = _define("blockwise", "Tensor x, int height, bool power_of_two", 2)
mxfp8 = _define(
    "mxfp8",
    "Tensor x, ScalarType dtype, bool rowwise, bool columnwise, bool swizzle, bool dbias",
    5,
)
fp8 = _define("fp8", "Tensor x, ScalarType dtype, Tensor? scale, bool dbias", 4)
reduce_dbias = _define("reduce_dbias", "Tensor partials, ScalarType dtype", 1)
