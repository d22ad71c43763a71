"""DeepGEMM's two grouped kernels, on a problem in Flagline's layout."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

INSTALL = "pip install --no-deps sgl-deep-gemm==0.1.5.post1 apache-tvm-ffi==0.1.11"
_ALIGNMENT = 128  # of each expert's rows, in the contiguous layout
_MASKED_ROWS = 256  # room for each expert, in the masked layout: whole tiles of any height


class Problem(NamedTuple):
    counts: Sequence[int]
    a: Tensor
    a_scale: Tensor
    b: Tensor
    b_scale: Tensor


def prepare(problem: Problem, masked: bool) -> tuple[Callable[[], None], Callable[[], Tensor]]:
    """A call to time, and one that collects its valid rows. The padding is done here, untimed."""
    import deep_gemm

    counts, a, a_scale, *weights = problem
    experts, columns, depth = problem.b.shape
    rooms = [_MASKED_ROWS if masked else -(-count // _ALIGNMENT) * _ALIGNMENT for count in counts]
    sizes, room = torch.tensor([counts, rooms], device=a.device)
    owners = torch.repeat_interleave(sizes)
    shifts = (room - sizes).cumsum(0) - (room - sizes)
    rows = torch.arange(len(a), device=a.device) + shifts[owners]
    padded = a.new_zeros(sum(rooms), depth, dtype=torch.uint8)
    scale = a_scale.new_ones(sum(rooms), a_scale.shape[1])
    padded[rows], scale[rows] = a.view(torch.uint8), a_scale
    out = a.new_zeros(sum(rooms), columns, dtype=torch.bfloat16)
    tensors = [padded.view(a.dtype), scale, out]
    if masked:
        tensors = [x.view(experts, _MASKED_ROWS, -1) for x in tensors]
        function = deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked
        layout = sizes.int(), max(counts)
    else:
        indices = torch.full((sum(rooms),), -1, dtype=torch.int32, device=a.device)
        indices[rows] = owners.int()
        function, layout = deep_gemm.m_grouped_fp8_gemm_nt_contiguous, (indices,)
    inputs = tensors[0], tensors[1].mT.contiguous().mT  # or each call would transpose the scales
    return lambda: function(inputs, tuple(weights), tensors[2], *layout), lambda: out[rows]


class Call(NamedTuple):
    """All that DeepGEMM's choice of kernel can depend on."""

    counts: Sequence[int]
    columns: int
    depth: int
    masked: bool


def _run_on_zeros(calls: Sequence[Call]) -> None:
    for counts, columns, depth, masked in calls:
        rows, experts, steps = sum(counts), len(counts), depth // 128
        a, b = (
            torch.zeros(shape, dtype=torch.uint8, device="cuda").view(torch.float8_e4m3fn)
            for shape in ((rows, depth), (experts, columns, depth))
        )
        a_scale = torch.ones(rows, steps, device="cuda")
        b_scale = torch.ones(experts, columns // 128, steps, device="cuda")
        prepare(Problem(counts, a, a_scale, b, b_scale), masked)[0]()
        torch.cuda.synchronize()
        del a, b
        torch.cuda.empty_cache()


def fill_cache(batches: Sequence[Sequence[Call]], seconds: float) -> None:
    """DeepGEMM compiles for seconds on each shape, so a process for each batch does that first.

    They have all left the GPU when this returns or raises multiprocessing.TimeoutError.
    """
    processes = min(len(batches), len(os.sched_getaffinity(0)))
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        pool.map_async(_run_on_zeros, batches, chunksize=1).get(seconds)
