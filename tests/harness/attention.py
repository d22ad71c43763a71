"""Inputs for sparse decode and an fp64 oracle. They share no code with the library."""

import math
from typing import NamedTuple

import torch

from flagline.kernels.attention import sparse_decode

E4M3 = torch.float8_e4m3fn
VARIANTS = [("scaled", 576), ("scaled", 512), ("raw", 576), ("raw", 512)]
NAN_BYTE = 0xFF  # in E4M3, bf16 and fp32 alike


class Problem(NamedTuple):
    q: torch.Tensor
    kv: torch.Tensor
    indices: torch.Tensor
    scale: float
    kv_format: str

    def solve(self):
        return sparse_decode(*self[:3], scale=self.scale, kv_format=self.kv_format)


def join_rows(codes, scales, rope):
    return torch.cat([part.view(torch.uint8) for part in (codes, scales, rope) if part.numel()], 1)


def make_cache(tokens, kv_format, width, size=0.1):
    """Keys of about `size`. Scales differ from run to run, and use all of an fp32's bits."""
    if kv_format == "raw":
        return (torch.randn(tokens, width) * size).to(E4M3).view(torch.uint8)
    codes = (torch.randn(tokens, 512) * 64).clamp(-448, 448).to(E4M3)
    scales = (0.5 + torch.rand(tokens, 4)) * size / 64
    return join_rows(codes, scales, (torch.randn(tokens, width - 512) * size).bfloat16())


def make_problem(device, rows, heads, top_k, kv_format="scaled", width=576, tokens=300, size=0.1):
    """The sizes are those for which FlashMLA's tolerances are meant. Indices repeat."""
    torch.manual_seed(rows * heads + top_k)
    q = torch.randn(rows, heads, width).bfloat16()
    indices = torch.randint(tokens, (rows, top_k), dtype=torch.int32)
    tensors = q, make_cache(tokens, kv_format, width, size), indices
    return Problem(*[x.to(device) for x in tensors], 4 / math.sqrt(width), kv_format)


def keys_of(rows, kv_format):
    """Cache rows [n, bytes] as bf16."""
    if kv_format == "raw":
        return rows.view(E4M3).bfloat16()
    scales = rows[:, 512:528].contiguous().view(torch.float32).repeat_interleave(128, 1)
    values = (rows[:, :512].view(E4M3).float() * scales).bfloat16()
    return torch.cat([values, rows.view(torch.bfloat16)[:, 264:]], 1)


def oracle(problem):
    """The output, the LSE, and the output that the values' magnitudes would give."""
    q, kv, indices, scale, kv_format = problem
    valid = (indices >= 0) & (indices < len(kv))
    keys = q.new_zeros((*indices.shape, q.shape[-1]), dtype=torch.float64)
    if valid.any():
        keys[valid] = keys_of(kv[indices[valid].long()], kv_format).double()
    scores = (q.double() @ keys.mT * scale).masked_fill(~valid[:, None], -math.inf)
    empty = ~valid.any(-1)[:, None]
    weights = scores.softmax(-1).masked_fill(empty[..., None], 0)
    lse = scores.logsumexp(-1).masked_fill(empty, math.inf)
    return weights @ keys[..., :512], lse, weights @ keys[..., :512].abs()


def assert_within(got, expected, allowed, what):
    wrong = ~(((got - expected).abs() <= allowed) | (got == expected))
    wrong = torch.where(expected.isfinite(), wrong, got != expected)
    wrong &= ~(got.isnan() & expected.isnan())
    if wrong.any():
        places = wrong.nonzero()
        axes = ", ".join(
            f"{name} {along.unique()[:12].tolist()}"
            for name, along in zip(("rows", "heads", "columns"), places.T, strict=False)
        )
        raise AssertionError(
            f"{what}: {len(places)} of {wrong.numel()} are wrong, in {axes}; from "
            f"{places[0].tolist()}: {got[wrong][:6].tolist()}, not {expected[wrong][:6].tolist()}"
        )


def check(problem, results=None, usual=True):
    """`usual` inputs also meet FlashMLA's tolerances, which are absolute for small outputs."""
    out, lse = results or problem.solve()
    expected, expected_lse, reach = oracle(problem)
    what = f"{problem.kv_format}, q {list(problem.q.shape)}, top-k {problem.indices.shape[-1]}"
    assert (out.dtype, lse.dtype) == (torch.bfloat16, torch.float32), what
    assert (out.shape, lse.shape) == (expected.shape, expected_lse.shape), what
    out, lse = out.double(), lse.double()
    allowed = (expected_lse.abs() * 8.01 / 65536).clamp(min=1e-6 if usual else 1e-4)
    assert_within(lse, expected_lse, allowed, f"the LSE for {what}")
    # One rounding to bf16 of each weight and of the result, and one to fp16 of each partial.
    allowed = (1.25 * reach + expected.abs()) / 256
    if usual:
        allowed = allowed.minimum((expected.abs() * 2.01 / 128).clamp(min=1e-3))
    assert_within(out, expected, allowed, f"the output for {what}")
    finite = expected.isfinite()
    error, size = (out - expected)[finite].square().sum(), (out**2 + expected**2)[finite].sum()
    assert not usual or error <= 5e-6 * size, f"{what}: cosine difference {error / size}"
