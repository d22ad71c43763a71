"""A thread that runs calls in the order in which they were given."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable

from flagline.collectives.backend.work import HostWork


class Worker:
    """The thread starts with the first call.

    Futures' callbacks run on the thread, one at a time. One that waits runs the queued calls
    itself, and their callbacks follow when it has returned.
    """

    def __init__(self, name: str):
        self.backlog: list[None] = []  # an entry a call, until its callbacks have run too
        self._name = name
        self._jobs: collections.deque[tuple[HostWork, Callable[[], object]]] = collections.deque()
        self._unannounced: collections.deque[HostWork] = collections.deque()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._changed = threading.Condition()

    def submit(self, work: HostWork, call: Callable[[], object]) -> None:
        with self._changed:
            if not self._stopped:
                if self._thread is None:
                    self._thread = threading.Thread(
                        target=self._serve, name=self._name, daemon=True
                    )
                    self._thread.start()
                work.hasten = self._run_until
                self.backlog.append(None)
                self._jobs.append((work, call))
                self._changed.notify_all()
                return
        work.run(call)

    def drain(self, interrupted: Callable[[], None]) -> None:
        """Wait for the calls given so far, and for those that their callbacks make."""
        if threading.current_thread() is self._thread:
            while self._jobs:
                self._run_next()
        elif self.backlog:
            try:
                with self._changed:
                    while self.backlog:
                        self._changed.wait(0.25)  # a signal may have gone to another thread
            except BaseException:
                interrupted()
                raise

    def stop(self, seconds: float) -> None:
        """Have the thread end after the calls given so far, and wait at most so long for that."""
        with self._changed:
            self._stopped = True
            self._changed.notify_all()
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(seconds)

    def _run_until(self, done: threading.Event) -> None:
        if threading.current_thread() is self._thread:
            while self._jobs and not done.is_set():
                self._run_next()

    def _run_next(self) -> None:
        work, call = self._jobs.popleft()
        work.settle(call)
        self._unannounced.append(work)

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._stopped)
            if not self._jobs:
                return
            self._run_next()
            while self._unannounced:
                self._unannounced.popleft().announce()
                with self._changed:
                    self.backlog.pop()
                    self._changed.notify_all()
