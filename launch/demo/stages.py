"""Times the stages of the layer's own forward pass."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from flagline.launch.bench import timing
from flagline.launch.bench.job import Job
from flagline.moe import FusedMoE

Times = dict[str, float]  # microseconds
Forward = Callable[[Callable[[str], object]], object]


def time_stages(job: Job, layer: FusedMoE, x: Tensor, rounds: int) -> Times:
    """Each stage's median on the rank where it is longest. Every rank must have tokens."""

    def forward(mark: Callable[[str], object]) -> None:
        layer(x)  # the ranks leave it in step
        mark("start")
        layer._forward(x, None, None, mark)

    samples = list((_replays if job.on_gpu else _calls)(job, forward, rounds))
    medians = [statistics.median(sample[name] for sample in samples) for name in samples[0]]
    return dict(zip(samples[0], job.largest(medians), strict=True))


def _calls(job: Job, forward: Forward, rounds: int) -> Iterator[Times]:
    ends: Times = {}
    for _ in range(rounds):
        job.align()
        forward(lambda stage: ends.update({stage: time.perf_counter() * 1e6}))
        yield {stage: ends[stage] - ends[before] for before, stage in itertools.pairwise(ends)}


def _replays(job: Job, forward: Forward, rounds: int) -> Iterator[Times]:
    ends: dict[str, torch.cuda.Event] = {}

    def mark(stage: str) -> None:
        ends[stage] = torch.cuda.Event(enable_timing=True, external=True)
        ends[stage].record()

    with timing._captured(lambda: forward(mark), 1) as graph:
        for _ in range(rounds):
            job.align()
            graph.replay()
            job.synchronize()
            yield {
                stage: ends[before].elapsed_time(ends[stage]) * 1e3
                for before, stage in itertools.pairwise(ends)
            }
