"""The order of the rows and the arithmetic of combine, in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor


def sort_slots(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The flat slots that name an expert, by expert and then in order; and each expert's count."""
    flat = ids.flatten().long()
    slots = ((flat >= 0) & (flat < experts)).nonzero().flatten()
    chosen = flat[slots]
    return slots[chosen.argsort(stable=True)], chosen.bincount(minlength=experts)


def weighted_sum(rows: Tensor, slots: Tensor, weights: Tensor, addend: Tensor | None) -> Tensor:
    """`rows[i]` is the result for flat slot `slots[i]`. Each product and sum is rounded to fp32."""
    tokens, top_k = weights.shape
    total = rows.new_zeros((tokens, rows.shape[1]), dtype=torch.float32)
    for choice in range(top_k):
        taken = (slots % top_k == choice).nonzero().flatten()
        token = slots[taken] // top_k
        total[token] += rows[taken].float() * weights[token, choice, None].float()
    if addend is not None:
        total += addend.float()
    return total.bfloat16()
