"""torch's message calls: natively on one node, and by gloo or NCCL between hosts."""

import contextlib
import threading
import time
import types
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from harness.cases import expect
from harness.reference import make_inputs
from harness.world import environment

import flagline
from flagline.collectives.backend.calls import Calls
from flagline.collectives.context import Context
from flagline.collectives.messages import carried
from flagline.collectives.messages.message import Message
from flagline.ipc.topology import Gpu

LARGE = 3_000_001  # more than the sockets or NCCL will buffer


def inputs_of(world, count, dtype=torch.float32):
    return make_inputs(world.seed(), world.size, count, dtype, world.device)


def with_gpu(uuid):
    """Only the carried messages see it: the collectives survey the real GPUs."""
    pretend = types.SimpleNamespace(describe_gpu=lambda device: Gpu(uuid, "a GPU", 1))
    return mock.patch.object(carried, "topology", pretend)


def carried_here(group):
    return isinstance(group.calls.peers, carried.CarriedMessages)


def on_route(world, route, function, *args, timeout=None):
    """For a carrier each rank is a host, and believes that the GPUs all differ, or are all one."""
    hosts = contextlib.nullcontext() if route == "node" else environment(HOST_ID=world.rank)
    with hosts:
        world.init_process_group("flagline", timeout or 3 * world.timeout)  # NCCL is slow to start
    peers = dist.group.WORLD.calls.peers
    assert carried_here(dist.group.WORLD) == (route != "node")
    with with_gpu(f"GPU {world.rank if route == 'nccl' else 0}"):
        function(world, *args)
    assert {pair.capturable for pair in getattr(peers, "_nccl", {}).values()} <= {route == "nccl"}


def briefly_on_route(world, *args):
    on_route(world, *args, timeout=2)


def runner(ranks, route):
    def run(function, size, *args, brief=False):
        start = briefly_on_route if brief else on_route
        ranks(start, size, route, function, *args, backend=None)

    return run


@pytest.fixture(params=["node", "gloo"])
def routed(request, ranks):
    """Runs a rank function on each route that takes any message."""
    return runner(ranks, request.param)


@pytest.fixture(params=["node", "gloo", pytest.param("nccl", marks=pytest.mark.nccl)])
def every_route(request, ranks, device):
    if (request.param, device) == ("nccl", "cpu"):
        pytest.skip("NCCL carries CUDA tensors only")
    return runner(ranks, request.param)


def batch(*calls):
    return dist.batch_isend_irecv([dist.P2POp(*call) for call in calls])


def wait_all(world, works):
    for work in works:
        assert work.wait(timedelta(seconds=3 * world.timeout)) and work.is_completed()


def rings(world):
    me, n = world.rank, world.size
    after, before = (me + 1) % n, (me - 1) % n
    for count in (LARGE, 1, 0):
        xs = inputs_of(world, count)
        left, right = (torch.zeros_like(xs[0]) for _ in range(2))
        negated = -xs[me]
        # Two ranks' plain sends would meet head-on in one NCCL stream, as with the nccl backend.
        if n > 2:
            wait_all(world, [dist.isend(xs[me], after), dist.irecv(left, before)])
            expect(world, left, xs[before], f"a ring of {count}")
            left.zero_()
        works = batch(
            (dist.isend, xs[me], after),
            (dist.isend, negated, before),
            (dist.irecv, left, before),
            (dist.irecv, right, after),
        )
        wait_all(world, works)
        expect(world, left, xs[before], f"a batch of {count}")
        expect(world, right, -xs[after], f"a batch of {count}, backwards")


def one_pair(world):
    """The other ranks make no call."""
    for dtype in (torch.bfloat16, torch.bool, torch.int16, torch.complex64):
        x = inputs_of(world, 12, dtype)[0].view(3, 4)
        if world.rank == 0:
            dist.send(x.T, 1)
            world.delay(0.01)
            dist.isend(x.clone(), 1)  # its work and tensor are dropped
        elif world.rank == 1:
            first, second = x.new_zeros(4, 3), x.new_zeros(4, 3).T
            assert dist.recv(first, 0) == 0
            (work,) = batch((dist.irecv, second, 0))
            work.get_future().wait()
            expect(world, first, x.T.contiguous(), f"{dtype} from a strided tensor")
            expect(world, second.contiguous(), x, f"{dtype} into a strided tensor")


def messages(world):
    rings(world)
    one_pair(world)
    dist.barrier()


@pytest.mark.parametrize("size", [2, 3])
def test_rings_batches_and_pairs(every_route, size):
    every_route(messages, size)


def around_a_collective(world):
    for count in (LARGE, 5):
        x, total = inputs_of(world, count)[0], torch.ones(4, device=world.device)
        if world.rank == 0:
            work = dist.isend(x, 1)
            dist.all_reduce(total)
            work.wait()
            dist.send(x, 1)  # the peer is in a collective, with its receive posted
            dist.all_reduce(total)
        else:
            first, second = torch.zeros_like(x), torch.zeros_like(x)
            dist.all_reduce(total)
            dist.recv(first, 0)
            work = dist.irecv(second, 0)
            dist.all_reduce(total)
            work.wait()
            expect(world, first, x, "a message from before the collective")
            expect(world, second, x, "a message received during it")
        assert total.tolist() == [4.0] * 4


def test_a_message_and_a_collective_do_not_hold_each_other_up(every_route):
    every_route(around_a_collective, 2)


def to_itself(world):
    for count in (LARGE, 1, 0):
        x = inputs_of(world, count)[world.rank]
        for order in (1, -1):
            out = torch.zeros_like(x)
            calls = [(dist.isend, x, world.rank), (dist.irecv, out, world.rank)]
            wait_all(world, batch(*calls[::order]))
            expect(world, out, x, f"{count} to itself")


def test_a_rank_sends_to_itself(routed):
    routed(to_itself, 2)


def thousands(world):
    values = torch.arange(2000.0, device=world.device)
    out, before = torch.zeros_like(values), threading.active_count()
    if world.rank == 0:
        works = [dist.irecv(out[tag], 1, tag=tag + 1) for tag in range(2000)]
        futures = [work.get_future() for work in works[:100]]
        assert threading.active_count() <= before + 5
        world.meet()
        wait_all(world, works)
        assert [future.wait()[0].item() for future in futures] == list(range(100))
        expect(world, out, values, "2000 messages")
    else:
        world.meet()
        works = [dist.isend(values[tag], 0, tag=tag + 1) for tag in reversed(range(2000))]
        assert threading.active_count() <= before + 5
        wait_all(world, works)


def test_pending_messages_take_no_thread_each(routed):
    routed(thousands, 2)


def beside_a_capture(world):
    x = inputs_of(world, 50_000)[0]
    out, counter = torch.zeros_like(x), torch.zeros(1, device=world.device)
    counter += 0  # loads the kernel
    if world.rank == 1:
        work, graph = dist.irecv(out, 0, tag=1), torch.cuda.CUDAGraph()
        future = work.get_future()
        with torch.cuda.graph(graph):
            world.meet()
            future.wait()
            counter += 1
        graph.replay()
        assert counter.item() == 1
        expect(world, out, x, "a message that landed during a capture")
    else:
        world.meet()
        dist.send(x, 1, tag=1)
    world.meet()


@pytest.mark.cuda
def test_a_message_spoils_no_capture(routed):
    routed(beside_a_capture, 2)


def tags_and_any_source(world):
    def full(value):
        return torch.full((3,), float(value), device=world.device)

    if world.rank:
        works = [dist.isend(full(10 * world.rank + tag), 0, tag=tag) for tag in (0, 1, 2)]
        works += [dist.isend(full(turn), 0, tag=3) for turn in range(10)]
        wait_all(world, works)
        return
    for source in (1, 2):
        outs = [full(-1) for _ in range(10)]
        wait_all(world, [dist.irecv(out, source, tag=3) for out in outs][::-1])
        assert [out[0].item() for out in outs] == list(range(10))
    for tag in (2, 0, 1):
        heard = {}
        for _ in range(2):
            out = full(-1)
            source = dist.recv(out, tag=tag)
            heard[source] = out.tolist()
        assert heard == {source: [10.0 * source + tag] * 3 for source in (1, 2)}


def test_tags_order_and_any_source(routed):
    routed(tags_and_any_source, 3)


def any_source_across_gpus(world):
    x = torch.zeros(3, device=world.device)
    with with_gpu(f"GPU {world.rank}"):
        work = dist.irecv(x) if world.rank == 0 else None
        world.meet()
        with pytest.raises(ValueError, match=f"cannot hear rank {1 - world.rank}"):
            work.wait() if work else dist.recv(x)
    world.meet()


@pytest.mark.cuda
def test_any_source_with_tag_0_is_refused_across_gpus_of_several_nodes(ranks):
    runner(ranks, "gloo")(any_source_across_gpus, 2)


def misuse(world):
    x, peer = torch.zeros(4, device=world.device), 1 - world.rank
    for message, call in (
        ("src=2 must be an integer from 0 to 1", lambda: dist.group.WORLD.recv([x], 2, 0)),
        ("tag=-1 must be an integer from 0", lambda: dist.send(x, peer, tag=-1)),
        ("expanded", lambda: dist.recv(x[:1].expand(4), peer)),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    for count in (3, 5):
        if world.rank == 0:
            dist.send(x.new_ones(count), 1, tag=1)
        else:
            with pytest.raises(ValueError, match=f"16 bytes, but rank 0 sent {4 * count}"):
                dist.recv(x, 0, tag=1)
    assert x.tolist() == [0.0] * 4
    if world.rank == 0:
        dist.send(x + 2, 1, tag=1)
    else:
        dist.recv(x, 0, tag=1)
        assert x.tolist() == [2.0] * 4


def test_misuse_is_refused_and_the_group_goes_on(routed):
    routed(misuse, 2)


def unanswered(world):
    x = torch.ones(4, device=world.device)
    if world.rank == 0:
        work = dist.irecv(x, 1)
        with pytest.raises(dist.DistBackendError, match="still pending"):
            work.wait(timedelta(seconds=0.05))
        with pytest.raises(flagline.CollectiveError, match=r"recv\(4 x .* rank 1 timed out"):
            work.wait()
    world.meet()


def test_a_silent_peer_is_named_at_the_timeout(routed):
    routed(unanswered, 2, brief=True)


def standing_receive(world):
    x = torch.full((2,), float(world.rank))
    work = dist.irecv(x, 1) if world.rank == 0 else None
    time.sleep(2.5)
    world.meet()
    (work or dist.isend(x, 0)).wait()
    assert x.tolist() == [1.0, 1.0]
    if world.rank == 0:
        with pytest.raises(RuntimeError, match="from rank 1 timed out after 2 s"):
            dist.irecv(x, 1).get_future().wait()
    world.meet()


@pytest.mark.cpu
def test_the_timeout_runs_from_the_wait(routed):
    routed(standing_receive, 2, brief=True)


class PosingAsCuda(torch.Tensor):
    is_cuda = True


def overtaken(world):
    """The sender posts the two in the opposite order, as when its pair is still coming up."""
    gloo = dist.group.WORLD.calls.peers._gloo
    cuda, cpu = torch.tensor([1 - world.rank]), torch.tensor([2 - 2 * world.rank])
    tensors = [cuda.as_subclass(PosingAsCuda), cpu][:: 1 if world.rank else -1]
    messages = [Message(world.rank == 0, x, 1 - world.rank, 0, world.timeout) for x in tensors]
    for transfer in [gloo.post(message, None) for message in messages]:
        transfer.wait()
    assert (cuda.item(), cpu.item()) == (1, 2)


@pytest.mark.cpu
def test_cuda_and_cpu_messages_with_tag_0_do_not_swap_between_nodes(ranks):
    runner(ranks, "gloo")(overtaken, 2)


def peer_leaves(world):
    (dist.recv if world.rank else dist.send)(torch.ones(4), 1 - world.rank)
    if world.rank == 0:
        with pytest.raises(flagline.CollectiveError, match="from rank 1 failed"):
            dist.recv(torch.ones(4), 1)
    dist.destroy_process_group()


@pytest.mark.cpu
def test_a_peer_that_leaves_is_named_at_once(routed):
    routed(peer_leaves, 2)


def send_and_leave(world):
    x = inputs_of(world, LARGE)[0]
    if world.rank == 0:
        dist.send(x, 1, tag=1)
    else:
        out = torch.zeros_like(x)
        dist.recv(out, 0, tag=1)
        expect(world, out, x, "the last message")
    dist.destroy_process_group()


def test_a_message_survives_its_senders_leaving(routed):
    routed(send_and_leave, 2)


def batch_ends(world):
    """What lets NCCL see a batch whole: its last message is told from the others."""
    group, peer, seen = dist.group.WORLD, 1 - world.rank, []
    route = group.calls.peers._route

    def note(message):
        seen.append(group.calls.peers._to_come > 1)
        return route(message)

    x, y = torch.ones(2), torch.zeros(2)
    with mock.patch.object(group.calls.peers, "_route", note):
        wait_all(world, batch((dist.isend, x, peer), (dist.irecv, y, peer)))
        wait_all(world, [dist.isend(x, peer), dist.irecv(y, peer)])
    assert seen == [True, torch.__version__ >= "2.14", False, False]
    assert y.tolist() == [1.0, 1.0]
    # torch can raise in mid-batch with no word to the group. The next batch has its own count.
    group.calls.expect_batch(3)
    group.calls.expect_batch(2)
    assert group.calls.peers._to_come == 2
    group.calls.peers._end_stale_batch()
    assert group.calls.peers._to_come == 0


@pytest.mark.cpu
def test_the_end_of_a_batch_is_found(ranks):
    runner(ranks, "gloo")(batch_ends, 2)


def monitored_barriers(world):
    group, brief = dist.group.WORLD, timedelta(seconds=0.3)
    store = group.calls._monitored_barrier._meeting.store if carried_here(group) else None
    with mock.patch.object(group.calls._monitored_barrier._meeting, "store", store):
        group.monitored_barrier()
        world.meet()
        if world.rank == 0:
            with pytest.raises(dist.DistBackendError, match="Ranks 1, 3 failed to pass"):
                group.monitored_barrier(brief, wait_all_ranks=True)
        elif world.rank == 2:
            with pytest.raises(dist.DistBackendError, match=r"Rank 2 succ.* rank 1, rank 3 failed"):
                group.monitored_barrier(brief)
    dist.barrier()


@pytest.mark.cpu
def test_monitored_barrier_tells_the_ranks_that_came_who_did_not(routed):
    routed(monitored_barriers, 4)


def tidy(world):
    """Rank 2 never answers rank 0's offer to connect."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True) if world.rank == 0 else None
    port = [store and store.port]
    dist.broadcast_object_list(port)
    store = store or dist.TCPStore("127.0.0.1", port[0])
    with environment(HOST_ID=world.rank):
        calls = Calls(
            Context(store, world.rank, world.size, world.timeout), timedelta(seconds=world.timeout)
        )
    x = torch.full((2,), float(world.rank))
    if world.rank < 2:
        (calls.send([x], 0) if world.rank else calls.recv_anysource([x])).wait()
        assert x.tolist() == [1.0, 1.0]
    calls.monitor_ranks(calls.timeout, False)
    calls.shutdown()
    world.meet()
    assert [
        key for key in store.list_keys() if "messages" in key or "monitored-barrier" in key
    ] == []
    assert "flagline-message" not in [thread.name for thread in threading.enumerate()]
    world.meet()


@pytest.mark.cpu
def test_messages_between_nodes_leave_no_key_and_no_thread(ranks):
    ranks(tidy, 3)
