"""A fault on one host reaches every rank of every host. Each letter is one rank's host."""

import os
import signal
import threading
import time

import pytest
import torch
from harness.collectives import UNEVEN, Call, invoke
from harness.failures import SLACK, TIMEOUT, expect_still_failed

import flagline

GATHER_SECONDS = 1.5
NCCL_ABORT_SECONDS = 6
LONG = 30  # a timeout that a test must not need


def communicator(world, hosts, timeout=LONG, warm=True):
    world.meet()
    comm = world.communicator(timeout=timeout, HOST_ID=hosts[world.rank])
    if warm:
        Call(world, "all_reduce", 8, torch.int32).run(comm).check()
    world.meet()
    return comm


def expect_failure(world, comm, call, *words, within=0):
    """The call fails in time and says why. So do later calls, and closing is quick."""
    start = time.monotonic()
    with pytest.raises(flagline.CollectiveError) as caught:
        call.run(comm)
        comm.synchronize()
    message = str(caught.value)
    for word in (call.text, *words):
        assert word in message
    assert call.name == "broadcast" or call.output.isnan().all()
    expect_still_failed(world, comm)
    comm.close()
    seconds = time.monotonic() - start
    assert seconds < within + GATHER_SECONDS + SLACK + NCCL_ABORT_SECONDS * world.cuda


def absent(world, hosts, warm):
    comm = communicator(world, hosts, 2 * TIMEOUT, warm)
    call, last = Call(world, "all_reduce", 8), world.size - 1
    if world.rank != last:
        expect_failure(world, comm, call, f"rank {last} had not begun", within=2 * TIMEOUT)
    world.meet()
    if world.rank == last:
        expect_failure(world, comm, call, f"rank {last} had not begun")


@pytest.mark.cpu
@pytest.mark.parametrize(("hosts", "warm"), [("aabb", True), ("aab", False)])
def test_every_rank_names_a_late_rank(ranks, hosts, warm):
    ranks(absent, len(hosts), hosts, warm)


MISMATCHES = {
    "size": ({"name": "all_reduce", "count": 8}, {"name": "all_reduce", "count": 7}),
    "op": ({"name": "all_reduce", "count": 8}, {"name": "all_reduce", "count": 8, "op": "AVG"}),
    "root": ({"name": "broadcast", "count": 8}, {"name": "broadcast", "count": 8, "root": 2}),
    "collective": ({"name": "all_gather", "count": 8}, {"name": "all_to_all", "count": 9000}),
}


def mismatched(world, hosts, odd_ranks, kinds):
    for kind in kinds:
        comm = communicator(world, hosts)
        calls = [Call(world, **options) for options in MISMATCHES[kind]]
        expect_failure(world, comm, calls[world.rank in odd_ranks], *(c.text for c in calls))


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("hosts", "odd_ranks"), [("aabb", (2, 3)), ("aabb", (1, 3)), ("aab", (2,))]
)
def test_mismatched_calls_fail_at_once(ranks, hosts, odd_ranks):
    ranks(mismatched, len(hosts), hosts, odd_ranks, list(MISMATCHES))


@pytest.mark.cuda
def test_mismatched_cuda_calls_fail_at_once(ranks):
    ranks(mismatched, 4, "aabb", (2, 3), ["size"])


def wrong_split(world):
    comm = communicator(world, "aabb")
    splits = [[2] * 4 for _ in range(4)]
    splits[0][3] += world.rank == 3
    x = torch.ones(8)
    with pytest.raises(flagline.CollectiveError, match="split from rank 0 differs"):
        invoke(comm, UNEVEN, x, splits=splits)
        comm.barrier()


@pytest.mark.cpu
def test_a_wrong_split_between_hosts_fails_the_group(ranks):
    ranks(wrong_split, 4)


def leaves(world, how):
    comm = communicator(world, "aabb", 2 * TIMEOUT if how == "SIGSTOP" else LONG)
    call = Call(world, "all_reduce", 8)
    if world.rank != 3:
        words = {"close": "rank 3 closed the group before", "abort": "rank 3 aborted the group"}
        expected = words.get(how, "rank 3 exited or stopped answering")
        expect_failure(world, comm, call, expected, within=2 * TIMEOUT * (how == "SIGSTOP"))
    elif how.startswith("SIG"):
        os.kill(os.getpid(), getattr(signal, how))
    else:
        getattr(comm._context, how)()


@pytest.mark.cpu
@pytest.mark.parametrize("how", ["close", "abort"])
def test_every_rank_names_a_rank_that_left(ranks, how):
    ranks(leaves, 4, how)


@pytest.mark.cpu
@pytest.mark.parametrize("how", ["SIGKILL", "SIGSTOP"])
def test_every_rank_names_a_dead_or_stopped_rank(doomed_ranks, how):
    doomed_ranks(leaves, 4, how, lost=[3])


def interrupted(world):
    comm = communicator(world, "ab")
    call = Call(world, "all_reduce", 8)
    if world.rank == 0:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            call.run(comm)
        comm.close()
        assert time.monotonic() - start < GATHER_SECONDS + SLACK
    world.meet()
    if world.rank == 1:
        expect_failure(world, comm, call, "rank 0 stopped on KeyboardInterrupt")


@pytest.mark.cpu
def test_ctrl_c_ends_a_wait_for_another_host(ranks):
    ranks(interrupted, 2)
