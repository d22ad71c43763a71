"""What is measured: a case, its random input and the answer that it must give."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.distributed import ReduceOp

from flagline.launch.bench.job import Job

# The names are those of nccl-tests.
DTYPES = {
    "int8": torch.int8,
    "uint8": torch.uint8,
    "int32": torch.int32,
    "uint32": torch.uint32,
    "int64": torch.int64,
    "uint64": torch.uint64,
    "half": torch.float16,
    "float": torch.float32,
    "double": torch.float64,
    "bfloat16": torch.bfloat16,
}
OPS = {
    "sum": ReduceOp.SUM,
    "prod": ReduceOp.PRODUCT,
    "max": ReduceOp.MAX,
    "min": ReduceOp.MIN,
    "avg": ReduceOp.AVG,
}
_SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class Case:
    collective: str
    count: int
    type: str
    op: str

    @property
    def dtype(self) -> torch.dtype:
        return DTYPES[self.type]

    @property
    def bytes(self) -> int:
        return self.count * self.dtype.itemsize


@dataclass(frozen=True)
class Problem:
    source: torch.Tensor
    expected: torch.Tensor
    tolerance: torch.Tensor | None
    """How far another order of operations may move each element; None where order is moot."""

    def spoil(self, out: torch.Tensor) -> None:
        """Make every element wrong, so that one left unwritten is counted."""
        torch.bitwise_not(_bits(self.expected), out=_bits(out))

    def count_wrong(self, out: torch.Tensor, exact: bool) -> int:
        if exact or self.tolerance is None:
            return int(torch.count_nonzero(_bits(out) != _bits(self.expected)))
        error = out.to(self.tolerance.dtype, copy=True).sub_(self.expected).abs_()
        return out.numel() - int(torch.count_nonzero(error <= self.tolerance))


@dataclass(frozen=True)
class Collective:
    """To add one, add an entry here and a method of the same name to each contender."""

    pose: Callable[[Job, Case, int], Problem]
    bus_factor: Callable[[int], float]


def _pose_all_reduce(job: Job, case: Case, seed: int) -> Problem:
    """Make every rank's input in turn, and combine them in rank order with one rounding."""
    floating = case.dtype.is_floating_point
    source = total = magnitude = _draw(job, case, seed * job.size)
    wide = torch.promote_types(case.dtype, torch.float32) if floating else source.dtype
    total = total.to(wide, copy=True)
    adds_floats = floating and case.op in ("sum", "avg")
    if adds_floats:
        magnitude = total.abs()
    for rank in range(1, job.size):
        values = _draw(job, case, seed * job.size + rank)
        if rank == job.rank:
            source = values
        if case.op == "prod":
            total *= values
        elif case.op in ("min", "max"):
            better = values < total if case.op == "min" else values > total
            total = torch.where(better, values, total)
        else:
            total += values
        if adds_floats:
            magnitude += values.abs()
    if case.op == "avg":
        # A tensor, because CUDA divides by a Python number by multiplying with its reciprocal.
        ranks = torch.full((), job.size, dtype=wide, device=job.device)
        total.div_(ranks, rounding_mode=None if floating else "trunc")
    if not floating:
        return Problem(source.view(case.dtype), total.view(case.dtype), None)

    tolerance = None
    if case.op not in ("min", "max"):
        # A peer may round at every step, and scale each input before it averages.
        info = torch.finfo(case.dtype)
        relative = (job.size + 3) * info.eps / (job.size if case.op == "avg" else 1)
        tolerance = (magnitude if adds_floats else total.abs()).mul_(relative).add_(info.tiny)
    return Problem(source, total.to(case.dtype), tolerance)


COLLECTIVES = {"all_reduce": Collective(_pose_all_reduce, lambda n: 2 * (n - 1) / n)}


def plan_in_place(case: Case, ranks: int, source: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Values to repeat an in-place call on, and how many calls they stay finite and normal for."""
    if not case.dtype.is_floating_point or case.op not in ("sum", "prod") or ranks == 1:
        return source, math.inf
    if case.op == "prod":
        return torch.ones_like(source), math.inf
    # Each sum multiplies by the number of ranks, so start near the bottom of the type's range.
    info = torch.finfo(case.dtype)
    low = math.log2(info.tiny) + (4 if case.dtype == torch.float16 else 30)
    return source * 2.0**low, (math.log2(info.max) - 4 - low) // math.log2(ranks)


def _draw(job: Job, case: Case, seed: int) -> torch.Tensor:
    generator = torch.Generator(job.device).manual_seed(seed)
    # torch has no arithmetic on wide unsigned types; small values act the same in signed ones.
    stand_in = case.dtype in (torch.uint32, torch.uint64)
    dtype = _SIGNED[case.dtype.itemsize] if stand_in else case.dtype
    values = torch.empty(case.count, dtype=dtype, device=job.device)
    if dtype.is_floating_point:
        if case.op == "prod":
            return values.uniform_(0.5, 1.5, generator=generator)
        return values.normal_(generator=generator)
    info = torch.iinfo(dtype)
    if stand_in:
        return values.random_(0, info.max // job.size, generator=generator)
    return values.random_(info.min, None, generator=generator)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_SIGNED[tensor.element_size()])
