"""Flagline's FP8 kernels as an experts implementation of transformers."""

from __future__ import annotations

import torch

from flagline.integrations.transformers import experts


def register() -> None:
    try:
        from transformers.integrations import finegrained_fp8, moe

        from flagline.integrations.transformers import gpt_oss

        registries = moe.ALL_EXPERTS_FUNCTIONS, finegrained_fp8.ALL_FP8_EXPERTS_FUNCTIONS
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"cannot import transformers' registries of experts implementations: {error}. "
            "flagline.transformers needs transformers 5 (it is tested with 5.27), and a working "
            "directory with no kernels/ folder, which would hide a package that transformers uses"
        ) from error
    # Each call looks for changed weights, which no graph can do.
    forward = torch.compiler.disable(experts.forward)
    for registry in registries:
        registry.register(experts.NAME, forward)
    gpt_oss.register()
