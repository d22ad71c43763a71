"""What a test function sees of its rank."""

import contextlib
import os
import time
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist

import flagline

# Seconds. CPU ranks may outnumber the cores four to one.
TIMEOUTS = {"cpu": 30, "cuda": 10}
CYCLES_PER_SECOND = 1.8e9


class PeerFailed(Exception):
    """This rank stopped only because the test had failed on another."""


def environment(**knobs):
    """Set FLAGLINE_ variables, named without their prefix, for a `with` block."""
    return mock.patch.dict(os.environ, {f"FLAGLINE_{k}": str(v) for k, v in knobs.items()})


class World:
    """One rank's part in one test. Leaving it closes whatever the test opened.

    Wrong values go into `faults` and fail the test at its end: the ranks stay in step, and one run
    shows every case that is wrong.
    """

    def __init__(self, rank, size, device_type, store_path):
        self.rank, self.size = rank, size
        self.cuda = device_type == "cuda"
        self.timeout = TIMEOUTS[device_type]
        self.faults = []
        self.device = torch.device("cpu")
        if self.cuda:
            self.device = torch.device("cuda", rank % torch.cuda.device_count())
            torch.cuda.set_device(self.device)
            torch.cuda.synchronize()
        self._store = dist.FileStore(store_path, -1)
        self._cleanup = contextlib.ExitStack()
        self._meetings = 0
        self._seeds = 0

    def init_process_group(self, backend, timeout=None):
        """Every call uses the same keys of the same store, as a job under torchrun does."""
        dist.init_process_group(
            backend,
            store=dist.PrefixStore("group", self._store),
            rank=self.rank,
            world_size=self.size,
            timeout=timedelta(seconds=timeout or self.timeout),
        )

    def communicator(self, group=None, timeout=None, **knobs):
        with environment(**knobs):
            return self._cleanup.enter_context(flagline.Communicator(group, timeout=timeout))

    def seed(self):
        """A new seed on each call, the same on every rank."""
        self._seeds += 1
        return self._seeds

    def meet(self, limit=60):
        """A host barrier that owes nothing to the library under test."""
        self._meetings += 1
        key = f"meeting/{self._meetings}"
        if self._store.add(key, 1) == self.size:
            self._store.set(f"{key}/full", "")
        deadline = time.monotonic() + limit
        while not self._store.check([f"{key}/full"]):
            if self._store.check(["left"]) and not self._store.check([f"{key}/full"]):
                raise PeerFailed
            assert time.monotonic() < deadline, f"{key} is not full after {limit} s"
            time.sleep(0.002)

    def delay(self, seconds):
        """Hold back this rank's next call: on the current stream, or on the host for CPU ranks."""
        if self.cuda:
            torch.cuda._sleep(int(seconds * CYCLES_PER_SECOND))
        else:
            time.sleep(seconds)

    def leave(self):
        self._store.set("left", "")
        try:
            self._cleanup.close()
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()
            # A failed init leaves this raised, and the ranks would then name their groups apart.
            dist.distributed_c10d._world.group_count = 0
        if self.cuda:
            torch.cuda.synchronize()  # raises if the context is beyond use
