"""The communicator: collectives on tensors, beside any process group."""

from __future__ import annotations

import atexit
import contextlib
import datetime
import logging
import os
from typing import Self

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from flagline.collectives import arguments, startup
from flagline.collectives.arguments import OpKind, ReduceOp
from flagline.collectives.engine import Prepared
from flagline.collectives.host import HostGroup
from flagline.ipc.errors import CollectiveError
from flagline.ipc.exchange import Exchange
from flagline.kernels.protocol.call import MAX_RANKS, Call, Collective

log = logging.getLogger("flagline")

_CPU = torch.device("cpu")
_MOST_PREPARED = 4096  # a serving job may see a new length on every call

# A captured graph may use a communicator that Python no longer refers to, so only close() ends one.
_open: set[Communicator] = set()


class Communicator:
    """Collectives among the ranks of a process group. Every rank makes the same calls in order.

    Making one is collective. `timeout` bounds each wait, and defaults to the group's.
    """

    __module__ = "flagline"

    def __init__(
        self,
        group: dist.ProcessGroup | None = None,
        *,
        timeout: float | datetime.timedelta | None = None,
    ):
        group = startup.resolve_group(group)
        if timeout is None:
            timeout = startup.group_timeout(group)
        self._start(startup.group_store(group), group.rank(), group.size(), timeout)

    @classmethod
    def _from_store(
        cls, store: Store, rank: int, size: int, timeout: float | datetime.timedelta
    ) -> Self:
        self = cls.__new__(cls)
        self._start(store, rank, size, timeout)
        return self

    def _start(
        self, store: Store, rank: int, size: int, timeout: float | datetime.timedelta
    ) -> None:
        self.rank = rank
        self.size = size
        exchange = Exchange.fresh(store, rank, size, arguments.parse_timeout(timeout))
        self._knobs, hosts = startup.agree(exchange)
        if size > MAX_RANKS or len(set(hosts)) > 1:
            raise exchange.fail(
                f"the group has {size} ranks on {len(set(hosts))} hosts; "
                f"it must have 1 to {MAX_RANKS} on one host"
            )
        if self._knobs.debug:
            _show_debug_log()
        self._ranks = HostGroup(exchange, self._knobs)
        self._prepared: dict[tuple[object, ...], Prepared] = {}
        self._unusable = ""
        _open.add(self)

    def all_reduce(
        self,
        tensor: torch.Tensor,
        op: ReduceOp = dist.ReduceOp.SUM,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Combine the ranks' tensors in rank order, in place or into `out`, and return the result.

        A CUDA call is queued on the current stream; a CPU call returns when it is complete.
        """
        result = tensor if out is None else out
        if type(op) is OpKind and arguments.is_plain(tensor):
            # A call seen before has passed every check that its key covers.
            key = (Collective.ALL_REDUCE, tensor.device, tensor.dtype, tensor.numel(), op)
            prepared = self._prepared.get(key)
            if prepared and (result is tensor or arguments.is_plain_twin(result, tensor)):
                prepared.run(tensor, result)
                return result
        source = destination = arguments.plain(tensor, "tensor")
        if out is not None:
            destination = arguments.plain(out, "out")
            arguments.check_like(destination, source)
            if destination.shape != source.shape:
                raise ValueError(
                    f"out has shape {tuple(destination.shape)}; "
                    f"it must have the input's, {tuple(source.shape)}"
                )
        arguments.check_writable(destination, "tensor" if out is None else "out")
        prepared = self._prepare_reduction(Collective.ALL_REDUCE, source, source.numel(), op)
        arguments.run_staged(prepared.run, source, destination)
        return result

    def barrier(self) -> None:
        """Return once every rank has called it, and has finished its queued CUDA calls."""
        self.synchronize()
        key = (Collective.BARRIER,)
        prepared = self._prepared.get(key) or self._prepare(key, Call(Collective.BARRIER), _CPU)
        nothing = torch.empty(0, device=_CPU)
        prepared.run(nothing, nothing)

    def synchronize(self) -> None:
        """Wait for this rank's queued CUDA calls, and raise if any call has failed."""
        self._check_usable()
        self._ranks.synchronize()

    def close(self) -> None:
        """Wait for the queued calls and free everything. Graphs that hold its calls end with it."""
        if not self._unusable:
            self._retire("the communicator is closed")
            self._ranks.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check(self) -> None:
        """Raise if a call is already known to have failed."""
        if not self._unusable:
            self._ranks.check()

    def _abort(self) -> None:
        """Make the waits of every rank give up now, and close."""
        if not self._unusable:
            self._ranks.abort(f"rank {self.rank} aborted the group")
            self.close()

    def _describe(self, tensor: torch.Tensor) -> tuple[str, int]:
        """How a sum of this tensor runs, and on how many blocks."""
        prepared = self._prepare_reduction(
            Collective.ALL_REDUCE, tensor, tensor.numel(), dist.ReduceOp.SUM
        )
        return prepared.method, prepared.blocks

    def _prepare_reduction(
        self, collective: Collective, tensor: torch.Tensor, elements: int, op: ReduceOp
    ) -> Prepared:
        dtype, kind = tensor.dtype, arguments.op_kind(op)
        key = (collective, tensor.device, dtype, elements, kind)
        if prepared := self._prepared.get(key):
            return prepared
        code = arguments.parse_op(kind, dtype)
        if dtype.is_complex:
            dtype, elements = dtype.to_real(), 2 * elements
        return self._prepare(key, Call(collective, dtype, elements, code), tensor.device)

    def _prepare(self, key: tuple[object, ...], call: Call, device: torch.device) -> Prepared:
        self._check_usable()
        prepared = self._ranks.prepare(call, device)
        if self._knobs.debug:
            grid = f" on {prepared.blocks} blocks" if prepared.blocks else ""
            log.debug("rank %d: %s on %s: %s%s", self.rank, call, device, prepared.method, grid)
        if len(self._prepared) >= _MOST_PREPARED:
            self._prepared.clear()
        self._prepared[key] = prepared
        return prepared

    def _check_usable(self) -> None:
        if self._unusable:
            raise ValueError(self._unusable)

    def _retire(self, reason: str) -> None:
        self._unusable = reason
        self._prepared.clear()
        _open.discard(self)


def _show_debug_log() -> None:
    log.setLevel(logging.DEBUG)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("flagline: %(message)s"))
        log.addHandler(handler)


def _close_all() -> None:
    for communicator in list(_open):
        with contextlib.suppress(CollectiveError):  # the watchdog has logged it
            communicator.close()


def _forget_all() -> None:
    for communicator in list(_open):
        communicator._retire("a forked process cannot use its parent's communicator")


atexit.register(_close_all)
os.register_at_fork(after_in_child=_forget_all)
