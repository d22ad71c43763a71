"""The ranks of one host: their status board, and an engine for each device type in use."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from flagline.collectives.board import Board
from flagline.collectives.cpu_engine import CpuEngine
from flagline.collectives.engine import ALONE, Prepared
from flagline.collectives.knobs import Knobs
from flagline.collectives.watchdog import Watchdog
from flagline.ipc.errors import CollectiveError
from flagline.ipc.exchange import Exchange
from flagline.kernels.protocol.call import Call

if TYPE_CHECKING:
    from flagline.collectives.cuda_engine import CudaEngine

# How long close() stays for the peers to unmap this rank's GPU scratch; a thread then takes over.
_LINGER_SECONDS = 1.0


class HostGroup:
    """One to eight ranks that share memory. An engine is set up by the first call that needs it."""

    def __init__(self, exchange: Exchange, knobs: Knobs):
        self._exchange = exchange
        self._knobs = knobs
        self._board = Board(exchange)
        self._watchdog = Watchdog(self._board, exchange.timeout)
        self._cpu: CpuEngine | None = None
        self._cuda: CudaEngine | None = None
        exchange.gone = self._board.gone

    def prepare(self, call: Call, device: torch.device) -> Prepared:
        self.check(call)
        if len(self._exchange.members) == 1:
            return ALONE
        common = (self._board, self._knobs, self._error, str(call))
        if device.type == "cpu":
            if self._cpu is None:
                with self._failing_the_group():
                    self._cpu = CpuEngine(self._exchange.branch("cpu"), *common)
            return self._cpu.prepare(call)
        if self._cuda is None:
            # Imported late: CPU jobs and `import flagline` should not pay for the CUDA bindings.
            from flagline.collectives.cuda_engine import CudaEngine

            with self._failing_the_group():
                self._cuda = CudaEngine(self._exchange.branch("cuda"), device, *common)
        return self._cuda.prepare(call, device)

    def check(self, call: Call | None = None) -> None:
        if self._board.page.failed:
            raise self._error(call)

    def synchronize(self) -> None:
        if self._cuda is not None:
            with self._failing_the_group():
                self._cuda.drain()
        self.check()

    def abort(self, reason: str) -> None:
        self._board.abort(reason)

    def close(self) -> None:
        """Finish the queued calls and free everything. It needs nothing from the other ranks."""
        try:
            if self._cuda is not None:
                with self._failing_the_group():
                    self._cuda.drain()
        finally:
            self._release()

    def _release(self) -> None:
        self._board.closed = True
        while self._cpu is not None and self._cpu.busy:
            self.abort(f"rank {self._exchange.rank} closed the group during a call")
            time.sleep(0.001)
        self._watchdog.close()
        if self._cpu is not None:
            self._cpu.close()
        if self._cuda is None:
            self._board.close()
            return
        self._cuda.unmap()
        self._board.leave()
        freeing = threading.Thread(target=self._free_last, args=(self._cuda,), daemon=True)
        freeing.start()
        freeing.join(_LINGER_SECONDS)

    def _free_last(self, cuda: CudaEngine) -> None:
        """CUDA forbids freeing memory that a peer still maps. A rank leaves once it maps none."""
        start = time.monotonic()
        while len(self._board.gone()) < len(self._board.members) - 1:
            time.sleep(min(0.2, 1e-3 + (time.monotonic() - start) / 20))
        cuda.free()
        self._board.close()

    def _error(self, call: Call | None) -> CollectiveError:
        cause = self._watchdog.cause()
        return CollectiveError(f"{call} failed: {cause}" if call else cause)

    @contextlib.contextmanager
    def _failing_the_group(self) -> Iterator[None]:
        """A rank that drops out halfway is out of step for good, so no rank may go on."""
        try:
            yield
        except CollectiveError as error:
            self.abort(str(error))
            raise
        except BaseException as error:
            self.abort(f"rank {self._exchange.rank} stopped on {error!r}")
            raise
