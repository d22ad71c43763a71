"""The one wrapper around gloo and NCCL. Making one is collective, and it moves flat bytes."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flagline.collectives.fallback.gloo_store import GlooStore
from flagline.ipc import store as stores
from flagline.ipc import time_limit
from flagline.ipc.errors import CollectiveError
from flagline.ipc.rendezvous import Rendezvous
from flagline.ipc.wait import wait_until
from flagline.kernels.runtime import torch_internals

UNSENT_TAG = (1 << 30) - 1  # no message has it
_FAREWELL_TAG = UNSENT_TAG - 1

_SLICE = datetime.timedelta(milliseconds=50)
_MOMENT = datetime.timedelta(milliseconds=1)
_LEAST_GATHER_SECONDS = 1.0
PROBE_SECONDS = 1.0  # each probe leaves a few bytes in gloo, so only a slow wait makes any
_CLOSING_SECONDS = 1.0
_TEN_YEARS = 3650 * 86400.0
_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"


def _from_root(root: int) -> Any:
    options = dist.BroadcastOptions()
    options.rootRank = root
    return options


class Gloo:
    """Its collectives block, and take CUDA tensors through host memory.

    They raise TimeoutError after the rendezvous's timeout. gloo's own comes `grace` seconds later.
    """

    def __init__(
        self,
        rendezvous: Rendezvous,
        check: Callable[[], None] = lambda: None,
        grace: float = 0,
        one_host: bool = False,
    ):
        self._size, self._index = len(rendezvous.members), rendezvous.index
        self._limit, self._grace = rendezvous.limit, grace
        self._check = check
        self._peers = [index for index in range(self._size) if index != self._index]
        self._farewells = torch.zeros(self._size, 1, dtype=torch.uint8, device="cpu")
        self._works: list[Any] = []  # never waited for; gloo drops a message with its work
        self._unfinished: list[Any] = []  # the works of collectives whose wait has not ended well
        host = "127.0.0.1" if one_host and not os.environ.get("GLOO_SOCKET_IFNAME") else None
        self._store = GlooStore(dist.PrefixStore("gloo", rendezvous.store), rendezvous.timeout)
        self._gloo = self._connect(rendezvous, host)

    def _connect(self, rendezvous: Rendezvous, host: str | None) -> Any:
        """gloo's own waits name no rank, ignore Ctrl-C, and add up to more than the timeout."""
        place = self._store, self._index, self._size, self._patience()
        made = stores.in_background(lambda: torch_internals.make_gloo(*place, host))
        deadline = time.monotonic() + rendezvous.timeout

        def ended() -> bool:
            self._check()
            return made.done()

        try:
            wait_until(ended, rendezvous.timeout)
            fault = str(made.exception() or "") if made.done() else "it timed out"
        finally:
            self._store.give_up()
        # A dead rank makes the others fail too, so first find out whether one is missing.
        left = max(deadline - time.monotonic(), _LEAST_GATHER_SECONDS)
        with time_limit.replaced(left):
            faults = rendezvous.gather("connecting by gloo", lambda: fault)
        for rank, fault in zip(rendezvous.members, faults, strict=True):
            if fault:
                raise rendezvous.fail(
                    f"rank {rank} could not connect to its peers; GLOO_SOCKET_IFNAME must name a "
                    f"network interface that they can reach: {fault}"
                )
        self._store.forget()
        return made.result()

    def all_to_all(self, out: Tensor, data: Tensor, receives: list[int], sends: list[int]) -> None:
        with self._on_host(out) as landing:
            self.start_all_to_all(landing, data.cpu(), receives, sends)()

    def start_all_to_all(
        self, out: Tensor, data: Tensor, receives: list[int], sends: list[int]
    ) -> Callable[[], None]:
        """For CPU tensors. It gives what waits for the call."""
        options = self._timed(dist.AllToAllOptions())
        return self._started(self._open().alltoall_base(out, data, receives, sends, options))

    def all_gather(self, out: Tensor, data: Tensor) -> None:
        sizes = [len(data)] * self._size
        self.all_to_all(out, data.cpu().repeat(self._size), sizes, sizes)

    def broadcast(self, data: Tensor, root: int) -> None:
        options = self._timed(_from_root(root))
        if root == self._index:
            self._started(self._open().broadcast([data.cpu()], options))()
            return
        with self._on_host(data) as landing:
            self._started(self._open().broadcast([landing], options))()

    def send(self, data: Tensor, peer: int, tag: int) -> Any:
        """The work of a message from host memory. Its wait cannot be polled or interrupted."""
        return self._open().send([data], peer, tag)

    def recv(self, out: Tensor, peer: int, tag: int) -> Any:
        return self._open().recv([out], peer, tag)

    def probe(self, peer: int) -> None:
        """Raise if the connection is lost. gloo never ends a receive that was under way by then."""
        self.recv(torch.empty(1, device="cpu"), peer, UNSENT_TAG)

    def abort(self) -> None:
        """gloo has no abort, but a receive that times out makes it drop all its connections."""
        for index in self._peers:
            with contextlib.suppress(RuntimeError):
                self.recv(torch.empty(1, device="cpu"), index, UNSENT_TAG).wait(_MOMENT)

    def close(self) -> None:
        """gloo's destructor waits for a receive that was cut off, until gloo's own timeout."""
        last, self._gloo, self._works = [self._gloo, self._works], None, []
        works, self._unfinished = self._unfinished, []
        if not wait_until(lambda: all(work.is_completed() for work in works), _CLOSING_SECONDS):
            try:
                stores.in_background(last.clear)
            except RuntimeError:  # Python 3.12 starts no thread at exit
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(last))

    def expect_farewells(self) -> None:
        """By these, a peer that has done its part and left is told from one that was cut off."""
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):  # the first call meets it again
                self._works.append(self.recv(self._farewells[peer], peer, _FAREWELL_TAG))

    def say_farewell(self) -> None:
        for peer in self._peers:
            with contextlib.suppress(RuntimeError):
                byte = torch.ones(1, dtype=torch.uint8, device="cpu")
                self._works.append(self.send(byte, peer, _FAREWELL_TAG))

    def _has_lost_a_peer(self) -> bool:
        for peer in self._peers:
            try:
                self.probe(peer)
            except RuntimeError:
                if not self._farewells[peer]:
                    return True
        return False

    def _open(self) -> Any:
        if (gloo := self._gloo) is None:
            raise CollectiveError("the group was closed")
        return gloo

    def _patience(self) -> datetime.timedelta:
        return datetime.timedelta(seconds=self._limit.current() + self._grace)

    def _timed(self, options: Any) -> Any:
        options.timeout = self._patience()
        return options

    @contextlib.contextmanager
    def _on_host(self, out: Tensor) -> Iterator[Tensor]:
        landing = torch.empty_like(out, device="cpu") if out.is_cuda else out
        yield landing
        if out.is_cuda:
            out.copy_(landing)

    def _started(self, work: Any) -> Callable[[], None]:
        """Note a collective's work for `close`, and give what waits for it."""
        self._unfinished.append(work)
        return lambda: self._wait(work)

    def _wait(self, work: Any) -> None:
        """In slices, so that Ctrl-C and failures elsewhere in the group get through."""
        start, probe_after, is_cut = time.monotonic(), PROBE_SECONDS, False

        def ended() -> bool:
            nonlocal probe_after, is_cut
            with contextlib.suppress(RuntimeError):
                work.wait(_SLICE)
            if work.is_completed():
                return True
            self._check()
            if (waited := time.monotonic() - start) > probe_after:
                if is_cut:  # and a call that had all its bytes by then would have ended
                    raise RuntimeError("a connection was lost in the middle of a transfer")
                is_cut = self._has_lost_a_peer()
                probe_after = waited + (PROBE_SECONDS if is_cut else waited)
            return False

        if not wait_until(ended, self._limit.current(), longest_pause=0):
            raise TimeoutError
        self._unfinished = [each for each in self._unfinished if each is not work]
        work.wait()


class Nccl:
    """Its calls are queued on the current stream.

    By default torch ends the process when one fails or times out. A caller that gives a `check` has
    a deadline and an abort of its own, and torch then stands aside.
    """

    def __init__(self, rendezvous: Rendezvous, check: Callable[[], None] | None = None):
        self._check, watched = check, check is not None
        seconds = _TEN_YEARS if watched else rendezvous.limit.seconds
        place = (
            dist.PrefixStore("nccl", rendezvous.store),
            rendezvous.index,
            len(rendezvous.members),
        )
        with _without_error_handling() if watched else contextlib.nullcontext():
            self._nccl = torch_internals.make_nccl(*place, datetime.timedelta(seconds=seconds))

    def all_to_all(self, out: Tensor, data: Tensor, receives: list[int], sends: list[int]) -> None:
        self._queue(self._nccl.alltoall_base, dist.AllToAllOptions(), out, data, receives, sends)

    def all_gather(self, out: Tensor, data: Tensor) -> None:
        self._queue(*torch_internals.all_gather_call(self._nccl), out, data)

    def broadcast(self, data: Tensor, root: int) -> None:
        self._queue(self._nccl.broadcast, _from_root(root), [data])

    def sum(self, data: Tensor) -> None:
        """In NCCL's own order, and in the tensor's own dtype, as `sum_shares` is."""
        self._queue(self._nccl.allreduce, dist.AllreduceOptions(), [data])

    def sum_shares(self, out: Tensor, data: Tensor) -> None:
        self._queue(*torch_internals.reduce_scatter_call(self._nccl), out, data)

    def send_and_recv(self, peer: int, messages: Sequence[tuple[bool, Tensor]]) -> None:
        """Launch (sending, bytes) pairs together, so that a send holds up no receive."""

        def post() -> None:
            for sending, data in messages:
                (self._nccl.send if sending else self._nccl.recv)([data], peer, 0)

        if messages:
            torch_internals.nccl_group(self._nccl, post).wait()

    def abort(self) -> None:
        """This and `close` may wait for a peer with no deadline."""
        self._nccl.abort()

    def close(self) -> None:
        self._nccl.shutdown()

    def _queue(self, method: Callable[..., Any], options: Any, *arguments: object) -> None:
        if self._check:
            self._check()  # after an abort, NCCL would connect anew with no one to stop it
        options.asyncOp = False  # which puts it on the current stream
        if (work := method(*arguments, options)) is not None:
            work.wait()


Carrier = Gloo | Nccl


@contextlib.contextmanager
def _without_error_handling() -> Iterator[None]:
    """torch reads the variable only while it makes a backend."""
    before = os.environ.get(_ERROR_HANDLING)
    os.environ[_ERROR_HANDLING] = "0"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_ERROR_HANDLING]
        else:
            os.environ[_ERROR_HANDLING] = before
