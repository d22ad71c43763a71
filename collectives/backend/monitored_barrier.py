"""torch's monitored_barrier: each rank reports to rank 0, which then says who did not.

On one node that goes by mail. The errors have gloo's words, which tools look for, and leave the
group usable.
"""

from __future__ import annotations

import contextlib
import datetime
import itertools
from typing import Any

import torch.distributed as dist

from flagline.ipc import store as stores
from flagline.ipc.errors import name_ranks
from flagline.ipc.rendezvous import Rendezvous
from flagline.ipc.wait import wait_until

_LINGER_SECONDS = 2.0


class MonitoredBarrier:
    def __init__(self, group: Rendezvous):
        self._meeting = group.branch("monitored-barrier")
        self._numbers = itertools.count()

    def run(self, timeout: datetime.timedelta, wait_all_ranks: bool) -> None:
        meeting, key, seconds = self._meeting, str(next(self._numbers)), timeout.total_seconds()
        failed = f"failed to pass monitoredBarrier in {seconds * 1000:.0f} ms"
        if meeting.rank == 0:
            if absent := self._lead(key, seconds):
                ranks = ", ".join(map(str, absent))
                who = f"Ranks {ranks}" if wait_all_ranks else f"Rank {absent[0]}"
                raise dist.DistBackendError(f"Rank 0 timed out in monitoredBarrier: {who} {failed}")
        elif (verdict := self._report(key, seconds)) != []:
            cause = f"{name_ranks(verdict)} {failed}" if verdict else "it exited or did not answer"
            raise dist.DistBackendError(
                f"Rank {meeting.rank} successfully reached monitoredBarrier, but received errors "
                f"while waiting for send/recv from rank 0: {cause}"
            )
        if not meeting.node_mail:
            self._release(key)

    def _release(self, key: str) -> None:
        """Rank 0 may serve the store and be about to exit, so it stays until all have read."""
        store = self._meeting.store

        def is_read() -> bool:
            return not stores.read(store, key, [0], _LINGER_SECONDS)

        stores.release(store, key, self._meeting.members)
        if self._meeting.rank == 0:
            with contextlib.suppress(stores.StoreLost):
                wait_until(is_read, _LINGER_SECONDS)

    def _lead(self, key: str, seconds: float) -> list[int]:
        meeting, present = self._meeting, {0: None}
        meeting.collect(key, present, seconds, lambda missing, gone: set(missing) <= set(gone))
        absent = [rank for rank in meeting.members if rank not in present]
        meeting.post(key, absent, meeting.timeout)
        return absent

    def _report(self, key: str, seconds: float) -> list[int] | None:
        """The absent ranks, or None if rank 0 did not say."""
        meeting = self._meeting
        meeting.post(key, None, meeting.timeout)
        # Mail brings every rank's report, which would pile up if it were not taken.
        skipped = [meeting.rank] if meeting.node_mail else meeting.members[1:]
        posts: dict[int, Any] = dict.fromkeys(skipped)
        # Rank 0 may come late, and its time starts only then.
        patience = seconds + meeting.timeout
        meeting.collect(key, posts, patience, lambda missing, gone: 0 not in missing or 0 in gone)
        return posts.get(0)
