"""Checks a collective's arguments, and stages tensors that the engines cannot take as they are."""

from __future__ import annotations

import datetime
import math
from collections.abc import Callable
from typing import TypeAlias, cast

import torch
import torch.distributed as dist

from flagline.kernels.protocol.call import REDUCIBLE, Op

OpKind: TypeAlias = dist.ReduceOp.RedOpType
ReduceOp: TypeAlias = dist.ReduceOp | OpKind

_OPS = {getattr(dist.ReduceOp, op.name): op for op in Op}
_BITWISE = (Op.BAND, Op.BOR, Op.BXOR)
# A century in nanoseconds still fits the kernels' 64-bit deadline.
_LONGEST_TIMEOUT = 100 * 365 * 86400.0


def parse_timeout(timeout: float | datetime.timedelta) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, datetime.timedelta) else timeout
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"timeout={timeout!r} must be a number of seconds or a timedelta")
    if not (seconds > 0 and math.isfinite(seconds)):
        raise ValueError(f"timeout={timeout!r} must be positive and finite")
    return min(float(seconds), _LONGEST_TIMEOUT)


def op_kind(op: ReduceOp) -> OpKind:
    if isinstance(op, OpKind):
        return op
    if isinstance(op, dist.ReduceOp):
        return cast(OpKind, op.op)  # type: ignore[attr-defined]
    raise TypeError(f"op={op!r} must be a torch.distributed.ReduceOp, such as ReduceOp.SUM")


def parse_op(kind: OpKind, dtype: torch.dtype) -> Op:
    """The operation, if it is defined for this dtype."""
    if dtype.is_complex:
        allowed = [Op.SUM, Op.AVG]
    elif dtype not in REDUCIBLE:
        names = ", ".join(str(d).removeprefix("torch.") for d in REDUCIBLE)
        raise TypeError(f"cannot reduce {dtype}: the dtype must be complex or one of {names}")
    elif dtype.is_floating_point:
        allowed = [op for op in Op if op not in _BITWISE]
    else:
        allowed = [op for op in Op if (op, dtype) != (Op.AVG, torch.bool)]
    if _OPS.get(kind) not in allowed:
        names = ", ".join(op.name for op in allowed)
        raise ValueError(f"cannot reduce {dtype} with {kind.name}: the op must be one of {names}")
    return _OPS[kind]


def plain(tensor: torch.Tensor, name: str) -> torch.Tensor:
    """The dense CPU or CUDA tensor behind an argument."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if type(tensor).__name__ == "AsyncCollectiveTensor":
        tensor = tensor.wait()  # type: ignore[attr-defined]
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError(f"{name} must be a dense tensor, not {tensor.layout} {tensor.dtype}")
    if tensor.device.type not in ("cpu", "cuda"):
        raise ValueError(f"{name} is on {tensor.device}; it must be on the CPU or a CUDA device")
    if tensor.numel() and not tensor.data_ptr():
        raise TypeError(f"{name}, a {type(tensor).__name__}, has no memory; pass a plain tensor")
    return tensor


def check_writable(tensor: torch.Tensor, name: str) -> None:
    if tensor.numel() and any(
        size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)} and strides {tensor.stride()}, so several of "
            "its elements overlap in memory; a tensor that is written must not be expanded"
        )


def check_like(out: torch.Tensor, tensor: torch.Tensor) -> None:
    if out.dtype != tensor.dtype:
        raise TypeError(f"out has dtype {out.dtype}; it must have the input's, {tensor.dtype}")
    if out.device != tensor.device:
        raise ValueError(f"out is on {out.device}; it must be on the input's, {tensor.device}")


def is_direct(tensor: torch.Tensor) -> bool:
    """Whether the tensor's memory holds its values, in order."""
    return tensor.is_contiguous() and not tensor.is_neg() and not tensor.is_conj()


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether any object is an ordinary tensor that an engine can take as it is."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout is torch.strided
        and is_direct(tensor)
        and not tensor.is_nested
    )


def is_plain_twin(out: torch.Tensor, tensor: torch.Tensor) -> bool:
    return (
        is_plain(out)
        and (out.shape, out.dtype, out.device) == (tensor.shape, tensor.dtype, tensor.device)
        and not overlap(out, tensor)
    )


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether two contiguous tensors share a byte."""
    a, b = first.data_ptr(), second.data_ptr()
    return a < b + second.nbytes and b < a + first.nbytes


def run_staged(
    run: Callable[[torch.Tensor, torch.Tensor], None], tensor: torch.Tensor, out: torch.Tensor
) -> None:
    """Run an element-wise call, copying whichever side the engines cannot use."""
    # Unlike no_grad, this mode may also write to inference tensors.
    with torch.inference_mode():
        direct = is_direct(tensor)
        source = tensor if direct else _like(tensor).copy_(tensor)
        if is_direct(out) and (source.data_ptr() == out.data_ptr() or not overlap(source, out)):
            run(source, out)
            return
        destination = _like(out) if direct else source
        run(source, destination)
        out.copy_(destination)


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
