"""A checked send or recv, and the handle on one that has been posted."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from flagline.collectives import staging
from flagline.ipc import at_exit
from flagline.ipc.errors import CollectiveError
from flagline.ipc.wait import wait_until
from flagline.kernels.runtime import torch_internals

TAGS = 1 << 30

_SLICE_SECONDS = 0.01  # how soon a wait notices a signal, a failure or a departure


class Message(NamedTuple):
    sending: bool
    tensor: torch.Tensor
    peer: int | None  # None receives from any rank
    tag: int
    seconds: float  # that a wait for it may take
    direct_on: int | None = None  # the device, if the tensor is known to travel as it is

    def __str__(self) -> str:
        dtype = str(self.tensor.dtype).removeprefix("torch.")
        peer = "any rank" if self.peer is None else f"rank {self.peer}"
        call, way = ("send", "to") if self.sending else ("recv", "from")
        return f"{call}({self.tensor.numel()} x {dtype}, tag {self.tag}) {way} {peer}"

    def buffer(self, device: torch.device | None = None) -> torch.Tensor:
        """The tensor, if its memory can travel as it is, or else one that can.

        The result is on `device`, which defaults to the tensor's.
        """
        tensor = self.tensor
        if self.direct_on is not None and device is None:
            return tensor
        device = device or tensor.device
        if tensor.device == device and staging.is_direct(tensor):
            return tensor
        with torch_internals.like_a_kernel(), torch.inference_mode():
            staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
            return staged.copy_(tensor) if self.sending else staged

    def fill(self, buffer: torch.Tensor) -> None:
        """Give the tensor the bytes of a contiguous one of its size, on any device."""
        tensor = self.tensor
        if buffer is not tensor and tensor.numel():
            with torch_internals.like_a_kernel(), torch.inference_mode():
                tensor.copy_(staging.flat(buffer, tensor.dtype).view(tensor.shape))

    def misfit(self, source: int, nbytes: int) -> ValueError:
        return ValueError(
            f"{self} has room for {self.tensor.nbytes} bytes, but rank {source} sent {nbytes}; "
            "the sizes must be equal"
        )

    def timed_out(self, rank: int) -> str:
        return f"on rank {rank}, {self} timed out after {self.seconds:g} s"


# Fails the group for a message's error, and gives the error to raise.
Fail = Callable[[Message, CollectiveError], CollectiveError]


class Transfer:
    """A posted message."""

    def __init__(self, message: Message):
        self.message = message
        self.source = message.peer  # of a receive that has joined

    def join(self, seconds: float) -> bool:
        """Whether the tensor may now be used, on the current stream if it is a CUDA tensor.

        It waits at most about so long, and raises the message's error.
        """
        raise NotImplementedError

    def poll(self) -> bool:
        """Whether the message is complete. It waits for nothing, and orders no caller's stream."""
        return self.join(0)

    def expire(self) -> Exception:
        """Give the message up, as its time has passed, and say what to raise."""
        raise NotImplementedError

    def wait(self) -> None:
        """The time runs from here, so a receive may stand for as long as its caller likes."""
        at_exit.guard(self._wait)

    def _wait(self) -> None:
        if not (self.join(_SLICE_SECONDS) or self.join_by(time.monotonic() + self.message.seconds)):
            raise self.expire()

    def join_by(self, deadline: float) -> bool:
        while (left := deadline - time.monotonic()) > 0:
            if self.join(min(left, _SLICE_SECONDS)):
                return True
        return self.join(0)  # this process may have been stopped while the message came

    def complete_by(self, deadline: float) -> bool:
        """Unlike `wait`, it waits for the GPU too, and leaves a late message pending."""
        return self.join_by(deadline) and wait_until(
            self.poll, deadline - time.monotonic(), longest_pause=_SLICE_SECONDS
        )
