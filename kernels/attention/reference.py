"""Sparse decode attention in plain PyTorch and fp32, for CPU tensors."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from flagline.kernels.attention import cache, outputs


def sparse_decode(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, scaled: bool
) -> tuple[Tensor, Tensor]:
    out, lse = outputs.sparse_decode(q, kv, indices, scale, scaled)
    pages = cache.as_pages(kv)
    page_tokens = pages.shape[1]
    with torch.autocast(q.device.type, enabled=False):
        for row, chosen in enumerate(indices.long()):
            chosen = chosen[(chosen >= 0) & (chosen < len(pages) * page_tokens)]
            if len(chosen) == 0:
                out[row], lse[row] = 0, math.inf
                continue
            rows = pages[chosen // page_tokens, chosen % page_tokens].contiguous()
            keys = cache.unpack(rows, scaled).float()
            scores = q[row].float() @ keys.T * scale
            out[row] = scores.softmax(-1) @ keys[:, : cache.VALUES]
            lse[row] = scores.logsumexp(-1)
    return out, lse
