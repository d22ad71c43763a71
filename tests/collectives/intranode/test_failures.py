"""A dead, absent, late or mismatched rank gives an error that names it, and never a hang."""

import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
from harness.cases import check, edges, forms
from harness.failures import SLACK, TIMEOUT, expect_still_failed, warm_communicator
from torch.distributed import ReduceOp

import flagline


def expect_failure(world, comm, culprit, count=8, dtype=torch.float32, op="SUM", within=TIMEOUT):
    """The call fails in time, says why and leaves no plausible result. Later calls fail too."""
    x = torch.ones(count, dtype=dtype, device=world.device)
    start = time.monotonic()
    with pytest.raises(flagline.CollectiveError) as caught:
        comm.all_reduce(x, getattr(ReduceOp, op))
        comm.synchronize()
    seconds, message = time.monotonic() - start, str(caught.value)
    assert seconds < within + SLACK
    assert f"rank {culprit}" in message
    assert f"all_reduce({count} x {str(dtype).removeprefix('torch.')}, {op.lower()})" in message
    if dtype.is_floating_point:
        numbers = int((~x.isnan()).sum())
        assert numbers == 0
    expect_still_failed(world, comm)


def test_the_error_is_a_torch_backend_error():
    assert issubclass(flagline.CollectiveError, dist.DistBackendError)


def absent(world):
    comm = warm_communicator(world)
    if world.rank != 1:
        expect_failure(world, comm, culprit=1)
    world.meet()
    # Rank 1 is late now, and must not take the data that its peers left for it as a success.
    expect_still_failed(world, comm)
    comm.close()
    check(world, world.communicator(), 1001)


def test_an_absent_rank_fails_every_rank_and_a_new_communicator_works(ranks):
    ranks(absent, 3)


def late_for_the_set_up(world):
    comm, x = world.communicator(timeout=TIMEOUT), torch.ones(8)
    if world.rank == 1:
        time.sleep(TIMEOUT * 1.5)
    with pytest.raises(flagline.CollectiveError, match="waiting for rank 1") as caught:
        comm.all_reduce(x)
    assert str(caught.value).count("making CPU scratch") == 1
    assert x.tolist() == [1] * 8
    expect_still_failed(world, comm)


@pytest.mark.cpu
def test_a_call_that_cannot_set_up_leaves_its_tensor_alone(ranks):
    ranks(late_for_the_set_up, 3)


def stalled_on_the_device(world):
    comm = warm_communicator(world)
    if world.rank == 0:
        expect_failure(world, comm, culprit=1)
        return
    x = torch.ones(8, device=world.device)
    world.delay(TIMEOUT * 1.5)
    comm.all_reduce(x)
    with pytest.raises(flagline.CollectiveError, match="rank 1"):
        comm.synchronize()
    expect_still_failed(world, comm)


@pytest.mark.cuda
def test_a_call_enqueued_in_time_but_run_too_late_fails(ranks):
    ranks(stalled_on_the_device, 2)


def queued_calls(world):
    comm = warm_communicator(world)
    if world.rank == 1:
        return
    tensors = [torch.ones(1001, device=world.device) for _ in range(10)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for x in tensors:
            comm.all_reduce(x)
    start = time.monotonic()
    graph.replay()
    with pytest.raises(flagline.CollectiveError, match="rank 1"):
        comm.synchronize()
    assert time.monotonic() - start < TIMEOUT + SLACK
    assert [bool(x.isnan().all()) for x in tensors] == [True] * 10


@pytest.mark.cuda
def test_calls_queued_behind_a_failure_do_not_each_wait(ranks):
    ranks(queued_calls, 2)


def slow(world):
    comm = warm_communicator(world, timeout=world.timeout)
    world.delay(0.6 * world.rank)
    check(world, comm, 1001)


def test_a_slow_rank_within_the_timeout_is_no_failure(ranks):
    ranks(slow, 2)


def mismatched(world, what):
    comm = warm_communicator(world, timeout=world.timeout)
    edge = max(edges(world, comm), default=4096) // 4
    usual, odd = {
        "size": ({"count": 8}, {"count": 6}),
        "empty": ({"count": 8}, {"count": 0}),
        "dtype": ({"dtype": torch.float32}, {"dtype": torch.int32}),
        "op": ({"op": "SUM"}, {"op": "MAX"}),
        "threshold": ({"count": edge}, {"count": edge + 1}),
    }[what]
    expect_failure(world, comm, culprit=1 - world.rank, **(odd if world.rank else usual))


@pytest.mark.parametrize("what", ["size", "empty", "dtype", "op", "threshold"])
def test_mismatched_calls_fail_on_every_rank_before_the_timeout(ranks, what):
    ranks(mismatched, 2, what)


def absent_from_the_backend(world):
    world.init_process_group("flagline", timeout=TIMEOUT)
    world.meet()
    x = torch.ones(8, device=world.device)
    dist.all_reduce(x)
    assert x.tolist() == [2] * 8
    if world.rank == 1:
        return
    start = time.monotonic()
    with pytest.raises(flagline.CollectiveError, match=r"rank 1"):
        dist.all_reduce(x)
        assert x.isnan().all()  # reached on CUDA only, where a call does not wait
        dist.all_reduce(x)
    assert time.monotonic() - start < TIMEOUT + SLACK
    with pytest.raises(flagline.CollectiveError):
        dist.barrier()


def test_the_backend_keeps_to_the_groups_timeout(ranks):
    ranks(absent_from_the_backend, 2, backend=None)


def absent_from(world, stage):
    comm = world.communicator(timeout=TIMEOUT) if stage != "start-up" else None
    if stage == "barrier":
        comm.barrier()
    if world.rank == 1:
        return
    start = time.monotonic()
    with pytest.raises(flagline.CollectiveError, match="rank 1"):
        comm = comm or world.communicator(timeout=TIMEOUT)
        comm.barrier() if stage == "barrier" else comm.all_reduce(torch.ones(8))
    assert time.monotonic() - start < TIMEOUT + SLACK


@pytest.mark.cpu
@pytest.mark.parametrize("stage", ["start-up", "first call", "barrier"])
def test_a_rank_absent_from(ranks, stage):
    ranks(absent_from, 3, stage)


def closed_early(world):
    for knobs in forms(world.device.type):
        with warm_communicator(world, timeout=world.timeout, **knobs) as comm:
            if world.rank == 0:
                # Several rounds on every block, and a ragged tail: all of it must end as NaN.
                expect_failure(world, comm, culprit=1, count=20_000_003, dtype=torch.bfloat16)


def test_every_form_gives_up_on_a_rank_that_has_closed(ranks):
    ranks(closed_early, 2)


def killed_in_mid_call(world):
    comm = warm_communicator(world, timeout=world.timeout)
    x = torch.zeros(10_000_000, device=world.device)
    comm.all_reduce(x)
    comm.synchronize()
    if world.rank == 2:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGKILL)).start()
    deadline = time.monotonic() + world.timeout
    with pytest.raises(flagline.CollectiveError, match="rank 2"):
        while time.monotonic() < deadline:
            comm.all_reduce(x)
            comm.synchronize()
    expect_still_failed(world, comm)
    # An access to the dead rank's memory must not have cost the survivors their CUDA context.
    assert torch.ones(4, device=world.device).sum().item() == 4


def test_survivors_outlive_a_rank_killed_in_mid_call(doomed_ranks):
    doomed_ranks(killed_in_mid_call, 3, lost={2})


def close_from_a_signal_handler(world, first_call):
    comm = world.communicator()
    x = torch.ones(8)
    if not first_call:
        comm.all_reduce(x)
    if world.rank == 0:
        previous = signal.signal(signal.SIGALRM, lambda *_: comm.close())
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            with pytest.raises(flagline.CollectiveError, match="rank 0 closed the group during"):
                comm.all_reduce(x)
        finally:
            signal.signal(signal.SIGALRM, previous)
    world.meet()


@pytest.mark.cpu
@pytest.mark.parametrize("first_call", [False, True])
def test_closing_during_a_call_ends_it(ranks, first_call):
    ranks(close_from_a_signal_handler, 2, first_call)


def last_call_fails(world):
    comm = world.communicator()
    x = torch.ones(8, dtype=torch.int32, device=world.device)
    comm.all_reduce(x)
    comm.synchronize()
    world.meet()
    if world.rank == 1:
        comm.close()
        return
    comm.all_reduce(x)
    with pytest.raises(flagline.CollectiveError, match="rank 1 exited or closed"):
        comm.close()


@pytest.mark.cuda
def test_close_raises_for_a_failed_call_that_nothing_has_reported(ranks):
    ranks(last_call_fails, 2)


def strided_mismatch(world):
    comm = world.communicator()
    x = torch.ones(4, 2 + world.rank, device=world.device).t()
    with pytest.raises(flagline.CollectiveError, match="disagree"):
        comm.all_reduce(x)
        comm.synchronize()
    assert x.isnan().all()


def test_a_failed_call_spoils_a_strided_output_too(ranks):
    ranks(strided_mismatch, 2)
