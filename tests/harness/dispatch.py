"""Routings, a check of one dispatch and combine, and what each must give.

Every rank can make every rank's inputs from a seed, so the expected values need no communication.
"""

import contextlib
from typing import NamedTuple

import torch

from flagline.kernels.quantize import reference
from flagline.moe.dispatcher import Dispatcher
from harness.kernels import assert_same_bits

ROUTINGS = ("random", "holes", "one expert", "none")


class Inputs(NamedTuple):
    x: torch.Tensor
    ids: torch.Tensor
    weights: torch.Tensor
    addend: torch.Tensor


def dispatcher(world, group=None, **settings):
    made = Dispatcher(group, device=world.device, **settings)
    return world._cleanup.enter_context(contextlib.closing(made))


def inputs(d, tokens, routing, seed, rank):
    """Ids repeat within a token, and a slot with no expert has a NaN weight."""
    options = {"generator": torch.Generator(d.device).manual_seed(8 * seed + rank)}
    options["device"] = d.device
    sizes = 2.0 ** torch.randint(-12, 12, (tokens, -(-d.hidden // 128)), **options)
    x = torch.randn(tokens, d.hidden, **options) * sizes.repeat_interleave(128, 1)[:, : d.hidden]
    ids = torch.randint(d.experts, (tokens, d.top_k), **options)
    if routing == "holes":
        # As int32, the last two are -1 and -2^31; as int64, the low half of one is a valid id.
        bad = torch.tensor([-1, -1, -2, d.experts, 2**31 - 1, 2**32 - 1, -(2**31)], device=d.device)
        bad = bad if seed % 2 else torch.cat([bad, bad.new_tensor([2**32, -(2**63)])])
        holes = bad[torch.randint(len(bad), ids.shape, **options)]
        ids = torch.where(torch.rand(ids.shape, **options) < 0.4, holes, ids)
    elif routing != "random":
        ids.fill_({"one expert": seed % d.experts, "none": -1}[routing])
    weights = torch.randn(tokens, d.top_k, **options)
    weights[(ids < 0) | (ids >= d.experts)] = torch.nan
    addend = torch.randn(tokens, d.hidden, **options).bfloat16()
    if seed % 2:
        ids, weights = ids.int(), weights.bfloat16()
    return Inputs(x.bfloat16(), ids, weights, addend)


def quantize(x):
    data, scale = reference.blockwise(x[None], 1, False)
    return data[0].view(torch.uint8), scale[:, : len(x)].t()


def expert(data, scale, ids):
    """A stand-in for the experts that tells tokens, blocks and experts apart."""
    values = data.view(torch.float8_e4m3fn).float()
    values = values * scale.repeat_interleave(128, 1)[:, : data.shape[1]]
    return (values * (1 + ids[:, None] / 8)).bfloat16()


def run_experts(d, got):
    """Rows past the offsets become NaN. It never waits for the GPU, so a graph can hold it."""
    rows = torch.arange(len(got.data), device=d.device, dtype=torch.int32)
    local = (rows[:, None] >= got.offsets[1:]).sum(1)
    results = expert(got.data, got.scale, local + d.local_experts.start)
    got.output.copy_(results.masked_fill((rows >= got.offsets[-1])[:, None], torch.nan))


def expected_rows(d, everyone):
    data, scale = quantize(torch.cat([given.x for given in everyone]))
    ids = torch.cat([given.ids for given in everyone]).long()
    wanted = torch.tensor(d.local_experts, device=d.device, dtype=torch.int64)
    local, token, _ = (ids == wanted[:, None, None]).nonzero().unbind(1)
    offsets = (local < torch.arange(len(wanted) + 1, device=d.device)[:, None]).sum(1)
    return offsets.int(), data[token], scale[token]


def expected_sum(d, given, with_addend):
    data, scale = quantize(given.x)
    total = torch.zeros_like(given.x, dtype=torch.float32)
    for ids, weights in zip(given.ids.long().t(), given.weights.float().t(), strict=True):
        term = weights[:, None] * expert(data, scale, ids).float()
        total = torch.where(((ids >= 0) & (ids < d.experts))[:, None], total + term, total)
    return (total + given.addend.float() if with_addend else total).bfloat16()


def compare(world, got, expected, what):
    """A wrong value fails the test at its end, so the ranks stay in step."""
    try:
        assert_same_bits(got, expected, what)
    except AssertionError as error:
        world.faults.append(str(error))


def compare_rows(world, d, got, everyone, what):
    expected = expected_rows(d, everyone)
    rows = len(expected[1])
    found = got.offsets, got.data[:rows].view(torch.uint8), got.scale[:rows]
    compare(world, found, expected, f"{what}: offsets, data and scale")


def check(world, d, tokens, routing="random"):
    """`tokens` has a count for each rank."""
    seed = world.seed()
    what = f"{tokens} tokens, {routing}, seed {seed}"
    everyone = [inputs(d, count, routing, seed, rank) for rank, count in enumerate(tokens)]
    given, with_addend = everyone[d.rank], seed % 3 == 0
    got = d.dispatch(given.x, given.ids)
    run_experts(d, got)
    out = d.combine(got, given.weights, given.addend if with_addend else None)
    compare_rows(world, d, got, everyone, what)
    compare(world, [out], [expected_sum(d, given, with_addend)], f"{what}: combine")
