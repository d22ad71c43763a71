"""The "flagline" backend of torch.distributed: a thin adapter over a communicator."""

from __future__ import annotations

import datetime
import types
from typing import Any, Self

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from flagline.collectives.communicator import Communicator

NAME = "flagline"


class Done(dist.Work):
    """A call that is complete, or queued on the stream that was current."""

    def __init__(self, communicator: Communicator, tensors: list[torch.Tensor]):
        super().__init__()
        self._communicator = communicator
        self._tensors = tensors
        self._event = None
        if tensors and tensors[0].is_cuda:
            self._event = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if self._event is not None:
            self._communicator._check()
            torch.cuda.current_stream(self._tensors[0].device).wait_event(self._event)
        return True

    def is_completed(self) -> bool:
        return self._event is None or self._event.query()

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        devices: list[Any] = [tensor.device for tensor in self._tensors if tensor.is_cuda]
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future(devices=devices)
        self.wait()
        future.set_result(self._tensors)
        return future


class FlaglineGroup(dist.ProcessGroup):
    """Subclasses the group itself: before torch 2.14, a backend cannot be written in Python."""

    supports_splitting = False
    supports_coalescing = False

    def __init__(self, store: Store, rank: int, size: int, timeout: datetime.timedelta):
        super().__init__(rank, size)  # type: ignore[call-arg]
        self.options = types.SimpleNamespace(_timeout=timeout)
        self._name = ""
        self._communicator = Communicator._from_store(store, rank, size, timeout)

    def allreduce(self, tensors: list[torch.Tensor], opts: Any = None) -> Done | None:  # type: ignore[override]
        opts = opts or dist.AllreduceOptions()
        for tensor in tensors:
            self._communicator.all_reduce(tensor, opts.reduceOp.op)
        return Done(self._communicator, tensors) if opts.asyncOp else None

    def barrier(self, opts: Any = None) -> Done:
        self._communicator.barrier()
        return Done(self._communicator, [])

    def shutdown(self) -> None:
        self._communicator.close()

    def abort(self) -> None:
        self._communicator._abort()

    def getBackendName(self) -> str:
        return NAME

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def _get_backend(self, device: torch.device) -> Self:  # type: ignore[override]
        return self

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu"), torch.device("cuda")]


def register() -> None:
    if not hasattr(dist.Backend, NAME.upper()):
        dist.Backend.register_backend(NAME, FlaglineGroup, devices=["cpu", "cuda"])
