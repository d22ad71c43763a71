"""Defines torch.library operators, which torch.compile keeps whole.

The dispatcher sends CPU tensors to the reference and CUDA tensors to the kernel, with no way from
one to the other. An operator's arguments have been checked by the public function that calls it.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Function = Callable[..., Any]


def define(name: str, schema: str, cpu: Function, cuda: Function, fake: Function) -> Any:
    qualified = f"flagline::{name}"
    torch.library.define(qualified, schema, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(qualified, "cpu", cpu)
    torch.library.impl(qualified, "cuda", cuda)
    torch.library.register_fake(qualified, fake)
    return getattr(torch.ops.flagline, name).default
