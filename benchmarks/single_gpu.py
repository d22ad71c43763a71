"""Timing on one GPU: the median of CUDA graph replays, each from a flushed L2."""

import statistics
from collections.abc import Callable
from typing import Any

import torch


class Timer:
    def __init__(self, rounds: int) -> None:
        self._rounds = rounds
        l2_bytes = torch.cuda.get_device_properties(0).L2_cache_size
        self._filler = torch.zeros(l2_bytes // 2, device="cuda")  # twice the L2

    def __call__(self, work: Callable[[], Any]) -> float:
        """Microseconds. The events are in the graph, so the time to launch it is not counted."""
        work()
        start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self._filler.sum()  # a read, which leaves no dirty lines for the work to write back
            start.record()
            work()
            end.record()
        times = []
        for _ in range(3 + self._rounds):
            graph.replay()
            torch.cuda.synchronize()
            times.append(start.elapsed_time(end) * 1000)
        return statistics.median(times[3:])


def time_copy(timer: Timer, traffic: int) -> float:
    """The faster of the driver's copy and torch's kernel, for `traffic` bytes read and written."""
    source, target = (torch.zeros(traffic // 8, device="cuda") for _ in range(2))
    return min(timer(lambda: target.copy_(source)), timer(lambda: torch.neg(source, out=target)))
