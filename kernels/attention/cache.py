"""The cache's two formats.

A "raw" row is E4M3 throughout. A "scaled" row is 512 E4M3 codes, four fp32 multipliers (one for
each 128 codes) and, at a width of 576, the 64 rope values in bf16.
"""

from __future__ import annotations

import torch
from torch import Tensor

from flagline.kernels.quantize.formats import E4M3

VALUES = 512  # the leading columns of a key, which are also its value
RUN = 128
ROPE_START = VALUES + 4 * (VALUES // RUN)
WIDTHS = (576, 512)
FORMATS = ("raw", "scaled")
DTYPES = (torch.uint8, torch.int8, E4M3)


def row_bytes(width: int, scaled: bool) -> int:
    return ROPE_START + 2 * (width - VALUES) if scaled else width


def as_pages(kv: Tensor) -> Tensor:
    """A view of any accepted cache as bytes [pages, tokens a page, bytes a token]."""
    pages = kv.view(torch.uint8)
    if kv.dim() == 4:
        return pages[:, :, 0]
    return pages[None] if kv.dim() == 2 else pages


def unpack(rows: Tensor, scaled: bool) -> Tensor:
    """Contiguous bytes [..., bytes a token] as the bf16 keys that attention uses."""
    if not scaled:
        return rows.view(E4M3).bfloat16()
    codes = rows[..., :VALUES].view(E4M3).float().unflatten(-1, (-1, RUN))
    scales = rows[..., VALUES:ROPE_START].view(torch.float32)
    values = (codes * scales[..., None]).flatten(-2).bfloat16()
    return torch.cat([values, rows.view(torch.bfloat16)[..., ROPE_START // 2 :]], dim=-1)
