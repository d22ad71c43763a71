"""Reads and switches torch's current CUDA stream cheaply.

DDP makes an asynchronous call for each bucket, inside the backward pass. torch.cuda's own
current_stream() and stream() would be much of its host time, so these go to what they wrap.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch


@functools.lru_cache(maxsize=256)
def _stream(stream_id: int, device_index: int, device_type: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(
        stream_id=stream_id, device_index=device_index, device_type=device_type
    )


def _make_current(stream: torch.cuda.Stream) -> None:
    """It makes the stream's device current too."""
    torch._C._cuda_setStream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


def current(device_index: int) -> torch.cuda.Stream:
    return _stream(*torch._C._cuda_getCurrentStream(device_index))


def within(stream: torch.cuda.Stream, call: Callable[[], object]) -> None:
    origin, device = current(stream.device_index), torch._C._cuda_getDevice()
    _make_current(stream)
    try:
        call()
    finally:
        _make_current(origin)
        if device != stream.device_index:
            torch._C._cuda_setDevice(device)
