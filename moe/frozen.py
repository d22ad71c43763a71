"""A module whose buffers keep their dtype, their device and their address."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

FOR_INFERENCE = "FusedMoE is for inference and has no backward pass"


class Frozen(nn.Module):
    """nn.Module would cast FP8 codes and their scales like any other floating-point tensor."""

    device: torch.device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind to(), half(), cuda() and the rest. A cast does nothing; a move is refused."""
        target = fn(torch.empty(0, device=self.device)).device
        if target != self.device:
            raise RuntimeError(
                f"a FusedMoE cannot move from {self.device} to {target}, as its workspace stays; "
                f"build it with device='{target}'"
            )
        return self

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            raise RuntimeError(f"{FOR_INFERENCE}, so its weights cannot require gradients")
        return self

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        """Copies in place, for the sake of captured graphs, and copies nothing after a fault."""
        own = dict(self.named_buffers())
        given = {name: state_dict[prefix + name] for name in own if prefix + name in state_dict}
        faults = [
            f"{prefix}{name} must be a {own[name].dtype} tensor of shape {list(own[name].shape)}, "
            f"not {_describe(value)}"
            for name, value in given.items()
            if _describe(value) != _describe(own[name])
        ]
        if faults := faults or self._faults_in(given, prefix):
            error_msgs += faults
            return
        metadata = local_metadata | {"assign_to_params_buffers": False}
        super()._load_from_state_dict(
            state_dict, prefix, metadata, strict, missing_keys, unexpected_keys, error_msgs
        )

    def _faults_in(self, given: dict[str, Tensor], prefix: str) -> list[str]:
        """What else is wrong with a state whose tensors have the right dtypes and shapes."""
        raise NotImplementedError


def _describe(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    kind = "meta" if value.is_meta else value.dtype
    return f"a {kind} tensor of shape {list(value.shape)}"
