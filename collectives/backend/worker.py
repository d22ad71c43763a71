"""A thread that runs calls in the order in which they were given."""

from __future__ import annotations

import collections
import threading
from collections.abc import Callable

from flagline.collectives.backend.work import HostWork


class Worker:
    """The thread starts with the first call.

    Every rank must make its calls in one order, also those in futures' callbacks. So a future takes
    a place in the queue when it is asked for, and its callbacks' calls run right there: the same
    place that they get if the future is complete and the callback runs on the caller.
    """

    def __init__(self, name: str):
        self.backlog: list[None] = []  # an entry a job, until it is done
        self._name = name
        self._jobs: collections.deque[Callable[[], object]] = collections.deque()
        self._thread: threading.Thread | None = None
        self._stopped = False
        self._changed = threading.Condition()

    def submit(self, work: HostWork, call: Callable[[], object]) -> None:
        work.hasten, work.in_turn = self._run_until, self._in_turn
        self._queue(lambda: work.run(call))

    def _in_turn(self, job: Callable[[], object]) -> None:
        if self.backlog:
            self._queue(job)
        else:
            job()

    def _queue(self, job: Callable[[], object]) -> None:
        with self._changed:
            if not self._stopped and threading.current_thread() is not self._thread:
                if self._thread is None:
                    self._thread = threading.Thread(
                        target=self._serve, name=self._name, daemon=True
                    )
                    self._thread.start()
                self.backlog.append(None)
                self._jobs.append(job)
                self._changed.notify_all()
                return
        job()

    def drain(self, interrupted: Callable[[], None]) -> None:
        """Wait for the calls given so far, and for those that their callbacks make."""
        if self.backlog and threading.current_thread() is not self._thread:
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
        """A callback that waits for a later call has to run the queue itself."""
        if threading.current_thread() is self._thread:
            while self._jobs and not done.is_set():
                self._run_next()

    def _run_next(self) -> None:
        self._jobs.popleft()()
        with self._changed:
            self.backlog.pop()
            self._changed.notify_all()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._jobs or self._stopped)
            if not self._jobs:
                return
            self._run_next()
