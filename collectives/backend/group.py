"""The process group. torch calls its methods, from Python and from C++.

A call goes straight to the backend, unless something has to see it in torch's dispatcher: a mode, a
tracer, a tensor subclass or the flight recorder. So does a shorthand form, which torch spells out.
"""

# torch's stubs have overloads that it never calls.
# mypy: disable-error-code="override"

from __future__ import annotations

import collections
import datetime
import weakref
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store

from flagline.collectives import ops
from flagline.collectives.backend import compat, handoff
from flagline.collectives.backend.calls import NAME, Calls
from flagline.collectives.backend.work import Work
from flagline.collectives.context import Context
from flagline.kernels.native._native import direct_device
from flagline.kernels.runtime.torch_internals import (
    PLAIN_TYPES,
    is_intercepted,
    is_wrapper,
    keep_from_dynamo,
)

_MESSAGES = ("send", "recv", "recv_anysource")
_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "barrier"),
    *("allgather", "allgather_coalesced", "all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced"),
    *("gather", "gather_single", "scatter", "alltoall", "all_to_all_single"),
)


@keep_from_dynamo
class FlaglineGroup(compat.Group):
    """Its collectives and messages are added below.

    A call returns None only if it is synchronous: torch's C++ callers would crash on it.
    """

    def __init__(self, store: Store, rank: int, size: int, timeout: datetime.timedelta):
        self.adopt(store, Calls(Context(store, rank, size, timeout), timeout))

    def adopt(self, store: Store, calls: Calls) -> None:
        self.calls = calls
        super().__init__(store, calls)
        self.runner = self.calls.runner
        self.is_recorded = compat.wants_flight_recorder()
        self.shortcut = None if self.is_recorded or self.runner.compares else self.runner.shortcut
        self._name = self._description = ""
        self._splits: collections.Counter[str] = collections.Counter()
        self.calls.group = weakref.ref(self)
        if not torch.cuda.device_count():
            # Sharded tensors go to the first device of this list that is not the CPU.
            dist.Backend.backend_capability[NAME] = ["cpu"]

    def context_in_turn(self) -> Context:
        return self.runner.context_in_turn()

    def split_group(
        self,
        ranks: Sequence[int],
        timeout: datetime.timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> FlaglineGroup | None:
        """Only the members take part. The new group has them in the order given."""
        ranks = list(ranks)
        if not ranks or len(set(ranks)) < len(ranks) or not set(ranks) <= set(range(self.size())):
            raise ValueError(
                f"ranks={ranks} must be one or more different ranks from 0 to {self.size() - 1}"
            )
        if self.rank() not in ranks:
            return None
        # torch's name for it may differ between ranks that have made different groups.
        members = "_".join(map(str, ranks))
        self._splits[members] += 1
        key = f"split:{members}:{self._splits[members]}"
        store, place = PrefixStore(key, self.get_group_store()), ranks.index(self.rank())
        child = FlaglineGroup(store, place, len(ranks), timeout or self.calls.timeout)
        child.setGroupName(group_name or f"{self._name}:{key}")
        child.setGroupDesc(group_desc or f"{self._description}:split")
        return child

    def monitored_barrier(
        self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self.calls.monitor_ranks(self.calls.timeout if timeout is None else timeout, wait_all_ranks)

    def start_coalescing(self, device: object = None) -> None:
        self.calls.start_coalescing()

    def end_coalescing(self, device: object = None) -> Work:
        return self.calls.end_coalescing()

    _start_coalescing = start_coalescing
    _end_coalescing = end_coalescing

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.calls.set_timeout(timeout)

    def _get_sequence_number_for_group(self) -> int:
        return self.runner.count

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from 0."""

    def shutdown(self) -> None:
        self.ended()
        self.calls.shutdown()

    def abort(self) -> None:
        self.ended()
        self.calls.abort()

    def getBackendName(self) -> str:
        return NAME

    def _get_backend_name(self) -> str:
        """torch asks this only to choose a device, and takes a GPU for any name but gloo's."""
        return NAME if torch.cuda.device_count() else "gloo"

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self.named()

    def getGroupDesc(self) -> str:
        return self._description


def _around_shrunk(backend: Any, store: Store, name: str) -> FlaglineGroup | None:
    if not isinstance(backend, Calls):
        return None
    group = FlaglineGroup.__new__(FlaglineGroup)
    group.adopt(PrefixStore(f"{name}/", store), backend)
    group.setGroupName(name)
    group.setGroupDesc("shrunk")
    return group


compat.wrap_shrunk_backends(_around_shrunk)


# The methods that may take the shortcut, with their rows.
_ROWS = {
    "allreduce": ops.ALL_REDUCE,
    "broadcast": ops.BROADCAST,
    "all_gather_single": ops.ALL_GATHER,
    "reduce_scatter_single": ops.REDUCE_SCATTER,
    "all_to_all_single": ops.ALL_TO_ALL,
}


def _are_ordinary(values: Sequence[Any]) -> bool:
    """Whether the dispatcher would do nothing with the tensors among these, and in their lists."""
    for value in values:
        if isinstance(value, torch.Tensor):
            if type(value) not in PLAIN_TYPES or value.is_meta or is_wrapper(value):
                return False
        elif isinstance(value, list | tuple) and not _are_ordinary(value):
            return False
    return True


def _add_method(name: str, torch_name: str) -> None:
    direct, dispatched = getattr(Calls, name), getattr(dist.ProcessGroup, torch_name)
    row, is_message = _ROWS.get(name), name in _MESSAGES
    reduces, has_root, sending = bool(row and row.reduces), bool(row and row.root), name == "send"
    arity = direct.__code__.co_argcount - 1

    def method(self: FlaglineGroup, *args: Any, **named: Any) -> Any:
        if named and named.keys() == {"opts"}:
            args, named = (*args, named["opts"]), {}
        if not named and len(args) == arity and (shortcut := self.shortcut) is not None:
            if row is not None:
                if (started := shortcut.run(row, reduces, has_root, args)) is not False:
                    return started and self.runner.started(row.name, *started)
            elif is_message and type(given := args[0]) is list and len(given) == 1:
                device = direct_device(given[0])
                if device is not None and shortcut.is_unobserved():
                    peer = args[1] if arity == 3 else None
                    return self.calls.post(sending, given[0], peer, args[-1], device)
        # torch's options types, and no type that a shorthand takes, have this attribute.
        spelt_out = is_message or (len(args) == arity and hasattr(type(args[-1]), "asyncOp"))
        unseen = spelt_out and not (named or self.is_recorded or is_intercepted())
        if unseen and _are_ordinary(args[:1] if is_message else args):
            return direct(self.calls, *args)
        compat.join_dispatcher()
        with handoff.expecting(getattr(args[-1], "reduceOp", None) if args else None) as works:
            work = dispatched(self, *args, **named)
        return works[0] if len(works) == 1 else work

    # torch's method calls the override again, unless the frame that called it has that name.
    method.__code__ = method.__code__.replace(co_name=torch_name)
    method.__name__ = method.__qualname__ = torch_name
    setattr(FlaglineGroup, torch_name, keep_from_dynamo(method))


for _name in (*_COLLECTIVES, *_MESSAGES):
    for _torch_name in compat.method_names(_name):
        _add_method(_name, _torch_name)
