"""Picks a launch's tally (tally.cuh), which no launch that may overlap it can have."""

from __future__ import annotations

import itertools

import torch
from cuda.bindings import driver

from flagline.kernels.driver import DriverError

COUNT = 4096  # as in tally.cuh

_numbers = itertools.count()
_taken: dict[tuple[int, int], int] = {}


def _queue(device: torch.device) -> tuple[int, int]:
    """Launches with equal answers run one after another, in every replay too.

    Two graphs that were captured on one stream may replay at once, so a capture is a queue apart.
    """
    if device.type != "cuda":
        return 0, 0
    stream = torch._C._cuda_getCurrentRawStream(device.index)
    with torch.cuda.device(device.index):
        if not torch.cuda.is_current_stream_capturing():
            return stream, 0
    status, _, capture, *_ = driver.cuStreamGetCaptureInfo(stream)
    if status:
        raise DriverError(f"cuStreamGetCaptureInfo failed with {status.name}")
    return stream, 1 + int(capture)


def pick(device: torch.device) -> int:
    """COUNT once all are taken. None comes back, since nothing says when a graph is gone."""
    queue = _queue(device)
    if queue not in _taken and len(_taken) < COUNT:
        _taken.setdefault(queue, min(next(_numbers), COUNT))
    return _taken.get(queue, COUNT)
