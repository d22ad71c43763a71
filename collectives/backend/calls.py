"""The backend: each of torch's calls, in terms of a context's."""

from __future__ import annotations

import contextlib
import datetime
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from flagline.collectives import ops
from flagline.collectives.backend import compat, lists, observers, sparse
from flagline.collectives.backend.buffers import Buffers
from flagline.collectives.backend.monitored_barrier import MonitoredBarrier
from flagline.collectives.backend.point_to_point import Futures, MessageWork
from flagline.collectives.backend.runner import Request, Runner, op_of
from flagline.collectives.backend.work import Batch, Tensors, Work
from flagline.collectives.context import Context
from flagline.ipc import at_exit
from flagline.ipc.errors import CollectiveError
from flagline.kernels.runtime.torch_internals import keep_from_dynamo

NAME = "flagline"

_LINGER_SECONDS = 2.0

_open: dict[Calls, None] = {}  # in the order of creation


def _only(values: list[Any]) -> Any:
    if not isinstance(values, (list, tuple)) or len(values) != 1:
        raise ValueError("a rank gives one tensor, or one list of tensors, in a list of length 1")
    return values[0]


def _is_sparse(tensor: object) -> bool:
    return isinstance(tensor, torch.Tensor) and tensor.is_sparse


@keep_from_dynamo
class Calls(compat.Backend):
    """Its methods are those that torch looks for on a backend."""

    supports_splitting = True  # the group does it
    supports_coalescing = supports_shrinking = True
    supports_time_estimate = _supports_time_estimate = False

    def __init__(self, context: Context, timeout: datetime.timedelta):
        super().__init__(context.rank, context.size)
        self.timeout = timeout
        self.group: Callable[[], Any] = lambda: None  # a weak reference
        self._context = context
        self.peers = self._context.messages
        self._monitored_barrier = MonitoredBarrier(self._context.rendezvous)
        self.runner = Runner(self._context)
        self._futures = Futures(self.peers.pause)
        self._buffers = Buffers(self.runner)
        _open[self] = None

    # The collectives. A request names the tensors that are written, read, and alike on all ranks.

    def allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        tensors, op = list(tensors), op_of(opts)
        request = Request("all_reduce", tensors, [], tensors)
        if tensors and all(map(_is_sparse, tensors)):
            return self.runner.run_at_once(
                request, opts, lambda: [sparse.all_reduce(self._context, t, op) for t in tensors]
            )

        def call() -> None:
            for tensor in tensors:
                self._context.run(ops.ALL_REDUCE, tensor, None, op)

        return self.runner.run(request, opts, call)

    allreduce_coalesced = allreduce_sparse = allreduce

    def all_gather_single(self, out: torch.Tensor, tensor: torch.Tensor, opts: Any) -> Work | None:
        return self.all_gather_single_coalesced([out], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Work | None:
        pairs = list(zip(outputs, inputs, strict=True))

        def call() -> None:
            for out, tensor in pairs:
                self._context.run(ops.ALL_GATHER, tensor, out)

        return self.runner.run(Request("all_gather", outputs, inputs, inputs), opts, call)

    def reduce_scatter_single(
        self, out: torch.Tensor, tensor: torch.Tensor, opts: Any
    ) -> Work | None:
        return self.reduce_scatter_single_coalesced([out], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any
    ) -> Work | None:
        pairs, op = list(zip(outputs, inputs, strict=True)), op_of(opts)

        def call() -> None:
            for out, tensor in pairs:
                self._context.run(ops.REDUCE_SCATTER, tensor, out, op)

        return self.runner.run(Request("reduce_scatter", outputs, inputs, inputs), opts, call)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        args = (ops.BROADCAST, _only(tensors), None, dist.ReduceOp.SUM, opts.rootRank)
        request = Request("broadcast", tensors, [], tensors)
        return self.runner.run(request, opts, self._context.run, *args)

    def reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        args = (ops.REDUCE, _only(tensors), None, op_of(opts), opts.rootRank)
        request = Request("reduce", tensors, [], tensors)
        return self.runner.run(request, opts, self._context.run, *args)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        pairs = [(list(each), tensor) for each, tensor in zip(outputs, inputs, strict=True)]
        written = [tensor for each in outputs for tensor in each]

        def call() -> None:
            for each, tensor in pairs:
                lists.all_gather(self._context, each, tensor)

        return self.runner.run(Request("all_gather", written, inputs, written), opts, call)

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any
    ) -> Work | None:
        """Here the outer list goes by rank."""
        return self.allgather([list(each) for each in zip(*outputs, strict=True)], inputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work | None:
        shares = list(_only(inputs))
        args = (self._context, _only(outputs), shares, op_of(opts))
        request = Request("reduce_scatter", outputs, shares, shares)
        return self.runner.run(request, opts, lists.reduce_scatter, *args)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work | None:
        shares = list(_only(outputs)) if outputs else []
        args = (self._context, shares, _only(inputs), opts.rootRank)
        return self.runner.run(Request("gather", shares, inputs), opts, lists.gather, *args)

    def gather_single(self, out: torch.Tensor, tensor: torch.Tensor, opts: Any) -> Work | None:
        args = (self._context, out, tensor, opts.rootRank)
        request = Request("gather", [out], [tensor], [tensor])
        return self.runner.run(request, opts, lists.gather_single, *args)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work | None:
        shares = list(_only(inputs)) if inputs else []
        args = (self._context, _only(outputs), shares, opts.rootRank)
        return self.runner.run(Request("scatter", outputs, shares), opts, lists.scatter, *args)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work | None:
        args = (ops.ALL_TO_ALL_UNEVEN, list(inputs), list(outputs))
        request = Request("all_to_all", outputs, inputs)
        return self.runner.run(request, opts, self._context.exchange, *args)

    def all_to_all_single(
        self,
        out: torch.Tensor,
        tensor: torch.Tensor,
        receive_splits: list[int],
        send_splits: list[int],
        opts: Any,
    ) -> Work | None:
        args = (tensor, out, list(send_splits) or None, list(receive_splits) or None)
        request = Request("all_to_all", [out], [tensor])
        return self.runner.run(request, opts, self._context.all_to_all, *args)

    def barrier(self, opts: Any) -> Work | None:
        if opts.asyncOp:  # the worker must not wait for CUDA calls, which may by then be later ones
            self._context.synchronize()
        request = Request("barrier", [], [])
        return self.runner.run(request, opts, self._context.barrier, not opts.asyncOp)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        is_set = opts.timeout >= datetime.timedelta(0)
        self.monitor_ranks(opts.timeout if is_set else self.timeout, wait_all_ranks)

    def monitor_ranks(self, timeout: datetime.timedelta, wait_all_ranks: bool) -> None:
        self._context.check_usable()
        self._context.check_failure()
        self._monitored_barrier.run(timeout, wait_all_ranks)

    # Messages, and coalescing blocks.

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._message(True, tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int | None, tag: int = 0) -> Work:
        return self._message(False, tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._message(False, tensors, None, tag)

    def _message(self, sending: bool, tensors: Tensors, peer: int | None, tag: int) -> Work:
        with observers.event("send" if sending else "recv", tensors):
            return self.post(sending, _only(tensors), peer, tag)

    def post(
        self, sending: bool, tensor: Any, peer: int | None, tag: int, direct_on: int | None = None
    ) -> Work:
        transfer = self._context.post(sending, tensor, peer, tag, direct_on)
        return self.runner.noted(MessageWork(transfer, self._futures))

    def start_coalescing(self) -> None:
        self.runner.batch = []
        self.peers.hold()

    def end_coalescing(self) -> Work:
        works, self.runner.batch = self.runner.batch or [], None
        self.peers.release()
        return Batch(works)

    def expect_batch(self, count: int) -> None:
        """The next `count` messages are one batch, though no coalescing block says so."""
        self.peers.hold(count)

    # Memory for DDP's buckets and FSDP2's buffers.

    def supports_tensor_alloc(self, device: torch.device | int) -> bool:
        """DDP asks from C++, with a device's index."""
        return compat.SERVES_DDP_BUCKETS or not isinstance(device, int)

    def allocate_tensor(self, count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        return self._buffers.allocate(count, dtype, torch.device(device))

    # Settings, and the end.

    def getBackendName(self) -> str:
        return NAME

    @property
    def options(self) -> Any:
        return compat.make_options(NAME, self.timeout)

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self._context.set_timeout(timeout)
        self.timeout = timeout

    _set_default_timeout = set_timeout

    def _get_sequence_number_for_group(self) -> int:
        return self.runner.count

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def eager_connect_single_device(self, device: torch.device) -> None:
        """torch binds `device_id` to a group that ours replaces, and tells us only here."""
        self.group().bound_device_id = device

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A new group needs nothing from the ranks outside it."""

    def shrink(self, excluded: list[int], flags: int = 0, options: Any = None) -> Calls:
        """The backend of the other ranks. torch then destroys this one."""
        if options is not None:
            raise ValueError(f'pg_options={options!r} must be None for a "{NAME}" group')
        if flags == dist.distributed_c10d.SHRINK_ABORT:
            self._context.group.abort(f"rank {self.rank()} aborted the group, to shrink it")
        return Calls(self.runner.context_in_turn().shrink(excluded), self.timeout)

    def shutdown(self) -> None:
        """Finish the calls that are pending, and free everything."""
        _open.pop(self, None)
        with contextlib.ExitStack() as stack:
            stack.callback(self._buffers.close)
            stack.callback(self.runner.worker.stop, _LINGER_SECONDS)
            stack.callback(self._futures.join, _LINGER_SECONDS)
            stack.callback(self._context.close)
            self.runner.worker.drain(self._context.abort)

    def abort(self) -> None:
        _open.pop(self, None)
        with contextlib.ExitStack() as stack:
            stack.callback(self._buffers.close)
            stack.callback(self.runner.worker.stop, _LINGER_SECONDS)
            stack.callback(self._futures.join, _LINGER_SECONDS)
            self._context.abort()


def _shut_down_all() -> None:
    """A thread that comes back from torch's C++ while Python is exiting aborts the process."""
    # An uncaught exception sets this. Peers should hear of a crash at once, not at the timeout.
    crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    for calls in reversed(list(_open)):
        with contextlib.suppress(CollectiveError):  # the watchdog has logged it
            (calls.abort if crashed else calls.shutdown)()


at_exit.run_last(_shut_down_all)
os.register_at_fork(after_in_child=_open.clear)
