"""A thread that runs calls in the order in which they were given."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable

from flagline.collectives.backend.work import HostWork


class Worker:
    """The thread starts with the first call."""

    def __init__(self, name: str):
        self.backlog: list[None] = []  # an entry a call, until its callbacks have run too
        self._name = name
        self._jobs: queue.SimpleQueue[tuple[HostWork, Callable[[], object]] | None]
        self._jobs = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._lock = threading.Lock()

    def submit(self, work: HostWork, call: Callable[[], object]) -> None:
        # A future's callback runs on the thread, and may wait for a call of its own, as the
        # PowerSGD hook does. Running that at once also keeps its place the same on every rank.
        with self._lock:
            if not self._stopped and threading.current_thread() is not self._thread:
                if self._thread is None:
                    self._thread = threading.Thread(
                        target=self._serve, name=self._name, daemon=True
                    )
                    self._thread.start()
                self.backlog.append(None)
                self._jobs.put((work, call))
                return
        work.run(call)

    def drain(self, interrupted: Callable[[], None]) -> None:
        """Wait for the calls given so far."""
        if self.backlog:
            marker = HostWork("an earlier call", [], interrupted)
            self.submit(marker, lambda: None)
            marker.wait()

    def stop(self, seconds: float) -> None:
        """Have the thread end after the calls given so far, and wait at most so long for that."""
        with self._lock:
            self._stopped = True
            self._jobs.put(None)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _serve(self) -> None:
        while job := self._jobs.get():
            job[0].run(job[1])
            del job  # or its tensors would live until the next call
            self.backlog.pop()
