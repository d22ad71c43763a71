"""Long runs of mixed calls with ranks delayed at random. Every result is checked."""

import bisect
import itertools
import random
import time

import pytest
import torch
from harness.cases import KIB, tier_sizes
from harness.reference import difference, make_inputs, reduce, wrong_elements
from torch.distributed import ReduceOp

KINDS = [(torch.bfloat16, "SUM"), (torch.float32, "SUM"), (torch.int32, "MAX")]


class Lane:
    """Calls of one dtype on adjacent slices of one buffer, which is filled and checked as a whole.

    So calls follow each other with no kernel between, and a stray write spoils a neighbour.
    """

    def __init__(self, world, dtype, op, sizes):
        self.world, self.op = world, op
        # The slices before the first ragged one stay aligned.
        counts = [max(1, size // dtype.itemsize) for size in sorted(sizes, key=lambda s: s % 16)]
        self.ends = list(itertools.accumulate(counts))
        self.buffer = torch.empty(self.ends[-1], dtype=dtype, device=world.device)
        self.slices = self.buffer.split(counts)

    def fill(self):
        world, buffer = self.world, self.buffer
        inputs = make_inputs(world.seed(), world.size, len(buffer), buffer.dtype, world.device)
        buffer.copy_(inputs[world.rank])
        self.expected = reduce(inputs, self.op)

    def check(self, comm, note):
        expected, self.expected = self.expected, None
        wrong = wrong_elements(self.buffer, expected)
        if wrong.any():
            index = bisect.bisect_right(self.ends, int(wrong.nonzero()[0]))
            got = self.slices[index]
            start = self.ends[index] - len(got)
            pytest.fail(
                f"{note}: {int(wrong.sum())} wrong in all, first in {len(got)} x {got.dtype}, "
                f"{self.op}, at element {start}, {comm._describe(got)}: "
                f"{difference(got, expected[start : self.ends[index]])}"
            )


class Plan:
    """A shuffled list of calls, mostly small, with every algorithm in it. Equal on all ranks."""

    def __init__(self, world, comm, draw, calls):
        self.world, self.comm = world, comm
        sizes = tier_sizes(world, comm)
        while len(sizes) < calls:
            largest = draw.choices([16 * KIB, 512 * KIB, 4096 * KIB], [90, 9, world.cuda])[0]
            size = int(largest * 2 ** draw.uniform(-11 if largest == 16 * KIB else -5, 0))
            sizes.append(size if draw.random() < 0.3 else -(-size // 16) * 16)
        draw.shuffle(sizes)
        self.lanes = [Lane(world, *kind, sizes[i :: len(KINDS)]) for i, kind in enumerate(KINDS)]
        self.steps = []
        for lane in self.lanes:
            for x in lane.slices:
                late = draw.randrange(10 * world.size) == world.rank
                delay = 1e-6 * 2 ** draw.uniform(0, 8)
                self.steps.append((x, getattr(ReduceOp, lane.op), delay if late else 0))
        draw.shuffle(self.steps)
        self.graph = None

    def run_eagerly(self):
        for x, op, delay in self.steps:
            if delay:
                self.world.delay(delay)
            self.comm.all_reduce(x, op)

    def capture(self):
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.run_eagerly()


def soak(world, rounds, calls_a_round):
    draw = random.Random(0)
    comm = world.communicator()
    plans = [Plan(world, comm, draw, calls_a_round) for _ in range(min(8, rounds))]
    calls, start = 0, time.monotonic()
    for turn in range(rounds):
        plan = plans[turn] if turn < len(plans) else draw.choice(plans)
        eager = draw.random() < 0.08 or plan.graph is None
        for lane in plan.lanes:
            lane.fill()
        if draw.randrange(world.size) == world.rank:
            world.delay(1e-5 * (turn % 100))
        plan.run_eagerly() if eager else plan.graph.replay()
        comm.synchronize()
        for lane in plan.lanes:
            lane.check(comm, f"round {turn}, {'eager' if eager else 'replayed'}")
        calls += len(plan.steps)
        if world.cuda and plan.graph is None:
            plan.capture()
    used = sorted({comm._describe(x)[0] for plan in plans for x, _, _ in plan.steps})
    if world.rank == 0:
        print(f"{calls} calls checked in {time.monotonic() - start:.1f} s: {used}", flush=True)
    return calls, used


def test_short_soak(ranks):
    assert [calls for calls, _ in ranks(soak, 3, 20, 250)] == [5000] * 3


@pytest.mark.soak
@pytest.mark.cuda
def test_a_million_calls(ranks):
    for calls, used in ranks(soak, 4, 1000, 1000, limit=600):
        assert calls == 1_000_000
        assert {name.split()[0] for name in used} == {"ll128", "warpsync", "bulk"}
