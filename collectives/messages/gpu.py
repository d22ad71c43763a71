"""CUDA messages on one node. The hosts match them, and kernels move their bytes through slots.

A send queues its copy at once, and tells the receiver's host which slot to read. The receiver
queues its copy when it is waited for. So a kernel only ever waits for one that is already queued.
"""

from __future__ import annotations

import dataclasses
import mmap
import struct
import threading

import torch

from flagline.collectives.config.knobs import Knobs
from flagline.collectives.intranode.streams import DeviceMark, new_order
from flagline.collectives.messages import streams
from flagline.collectives.messages.message import Message, Transfer
from flagline.collectives.messages.post import Post
from flagline.collectives.messages.slots import Pool, Slot, Slots
from flagline.collectives.messages.transfers import Receive, Send
from flagline.ipc.host_memory import Segment
from flagline.ipc.wait import wait_until
from flagline.kernels.collectives.library import LEAST_CAPABILITY
from flagline.kernels.collectives.message import MESSAGE, Hops, Watch
from flagline.kernels.collectives.protocol.call import Fault
from flagline.kernels.native._native import in_use
from flagline.kernels.runtime import driver, jit

_NOTE = struct.Struct("=QQQ?")  # the slab, the slot, its count, and whether the send is captured
_HOST_BLOCKS = 16  # they fill a PCIe link
# A host that runs far ahead of the GPUs would take a new slot for each message, so it is slowed.
_AHEAD_BYTES, _PACING_SECONDS = 256 << 20, 0.05


@dataclasses.dataclass(slots=True)
class _Hop:
    """One that has been queued."""

    stream: torch.cuda.Stream
    slot: Slot
    end: int  # the slot's count after it; 0 in a graph


class GpuMessages:
    def __init__(self, post: Post, device: torch.device, knobs: Knobs):
        self.device, self.index, self.mailbox = device, device.index, post
        gpu = jit.require(device, "a CUDA message", LEAST_CAPABILITY)
        jit.load(device, [MESSAGE], knobs.cache_dir)
        self._blocks = min(knobs.max_sms, gpu.sms)
        self._slots = Slots(post, device, knobs.transport)
        self._lock = threading.RLock()  # no one waits for a peer while holding it
        self._queued: dict[Slot, int] = {}  # each slot's count after this rank's last eager hop
        self._end = DeviceMark(device.index)
        self._has_graphs = self._closed = self._freed = False
        self.order = new_order(device.index)  # for its events
        with driver.on_device(device.index):
            page = Segment.create(mmap.PAGESIZE)
            page.close_descriptor()
            self._hops = Hops(device, self._slots.pin(page))
        self._watch = Watch.from_address(page.address)

    def post(self, message: Message) -> Transfer:
        sending, tensor, peer, tag, _, _ = message
        post = self.mailbox
        if not sending:
            post.check(message)
            return _GpuReceive(self, message)
        assert peer is not None
        stream, captured = streams.current(self.index), streams.is_capturing()
        buffer, nbytes = message.buffer(), tensor.nbytes
        with self._lock:
            post.check(message)
            pool, slot = self._slots.take(peer, nbytes)
            count = slot.count.value
            # The note goes first, so that the two hosts launch side by side.
            request = peer, tag, nbytes, _NOTE.pack(slot.slab, slot.number, count, captured)
            if (serial := post.box.announce(*request)) < 0:
                serial = post.retry(message, serial, _NOTE.size, post.box.announce, *request)
            hop = self._launch(message, buffer, peer, stream, slot, 0 if captured else count + 1)
            if not captured:  # a graph keeps its slot
                pool.busy.append((slot, count + 2))
        return _GpuSend(self, message, serial, hop, pool)

    def land(
        self, message: Message, source: int, nbytes: int, note: bytearray, captured: bool
    ) -> _Hop:
        """Queue the copy on the current stream. One of the wrong size only frees the slot."""
        slab, number, count, was_captured = _NOTE.unpack(note)
        if was_captured != captured:
            raise self.unlike(message, source)
        tensor, stream = message.tensor, streams.current(self.index)
        buffer = message.buffer() if nbytes == tensor.nbytes else None
        with self._lock:
            self.mailbox.check(message)
            slot = self._slots.find(source, slab, number)
            hop = self._launch(message, buffer, source, stream, slot, 0 if captured else count + 2)
        if buffer is not None and buffer is not tensor:
            message.fill(buffer)
        return hop

    def unlike(self, message: Message, source: int) -> Exception:
        reason = (
            f"only one end of rank {source}'s message to rank {self.mailbox.rank} is in a CUDA "
            "graph; capture both the send and the recv, or neither"
        )
        return self.mailbox.fail(message, reason)

    def is_filled(self, message: Message, source: int, note: bytearray) -> bool:
        slab, number, count, _ = _NOTE.unpack(note)
        with self._lock:
            self.mailbox.check(message)
            return self._slots.find(source, slab, number).count.value > int(count)

    def has_run(self, hop: _Hop) -> bool:
        with self._lock:
            return self._freed or hop.slot.count.value >= hop.end

    def follow(self, hop: _Hop) -> None:
        """Have the current stream come after it."""
        stream = streams.current(self.index)
        if stream != hop.stream and not (hop.end and self.has_run(hop)):
            stream.wait_stream(hop.stream)

    def pace(self, pool: Pool) -> None:
        def caught_up() -> bool:
            with self._lock:
                if not self._closed:
                    pool.reclaim(everywhere=True)
                return self._closed or not _is_far_ahead(pool)

        wait_until(caught_up, _PACING_SECONDS, spin=1e-3)

    def to_host(self, message: Message, source: int, nbytes: int, note: bytearray) -> None:
        """A receive into a CPU tensor. The kernel's deadline bounds it."""
        with streams.aside(self.device, None) as stream:
            staged = torch.empty(message.tensor.nbytes, dtype=torch.uint8, device=self.device)
            self.land(message._replace(tensor=staged, direct_on=None), source, nbytes, note, False)
            wait_until(stream.query, spin=1e-3, longest_pause=0.01)
            self.mailbox.check(message)
            if nbytes == staged.nbytes:
                message.fill(staged)

    def drain(self) -> None:
        """Wait for the eager hops, and for graphs replayed on the current stream."""
        board, stream = self.mailbox.workspace.board, streams.current(self.index)

        def over() -> bool:
            with self._lock:
                self._queued = {s: end for s, end in self._queued.items() if s.count.value < end}
            with driver.on_device(self.device.index):
                idle = streams.is_capturing() or stream.query()  # it raises after a kernel's fault
            return (idle or not self._has_graphs) and (not self._queued or bool(board.page.failed))

        wait_until(over, spin=1e-3, longest_pause=0.01)
        self.look()

    def close(self) -> None:
        """After the mailbox has closed."""
        try:
            if not self.mailbox.workspace.board.page.failed:
                self.drain()
        finally:
            with self._lock:
                self._end.place()
                self._closed = True

    def look(self) -> bool:
        """Pass news between the kernels and the status board. Whether a kernel is waiting."""
        watch, board = self._watch, self.mailbox.workspace.board
        for peer in range(self.mailbox.size):
            watch.gone[peer] = board.page.gone[peer]
            if watch.complaints[peer].fault:
                board.abort(self._explain(peer))
        if board.page.failed:
            watch.stop = 1
        waiting, watch.waiting = watch.waiting, 0
        return bool(waiting)

    def gave_up(self) -> bool:
        with self._lock:
            unfinished = not self._freed and any(s.count.value < n for s, n in self._queued.items())
            return unfinished or any(each.fault for each in self._watch.complaints)

    def has_ended(self) -> bool:
        return not self._end.is_placed or self._end.is_passed()

    def free(self) -> None:
        """If a capture kept the mark from being placed, the memory stays until the process ends."""
        with self._lock:
            self._watch, self._freed = Watch.from_buffer_copy(self._watch), True
            self.order.close()
            if self._end.is_placed:
                self._slots.free()

    def _launch(
        self,
        message: Message,
        buffer: torch.Tensor | None,
        peer: int,
        stream: torch.cuda.Stream,
        slot: Slot,
        end: int,
    ) -> _Hop:
        sending, tensor, _, tag, seconds, _ = message
        address, nbytes = (0, 0) if buffer is None else (buffer.data_ptr(), buffer.nbytes)
        blocks = self._blocks if slot.on_gpu else min(self._blocks, _HOST_BLOCKS)
        label = tag, tensor.nbytes, int(seconds * 1e9)
        try:
            launch = self._hops.launcher(nbytes, blocks, sending, not end)
            launch(slot.turn, slot.data, address, nbytes, peer, sending, *label)
        except BaseException as error:  # the peer counts on this hop
            self.mailbox.workspace.abort(f"rank {self.mailbox.rank} stopped on {error!r}")
            raise
        if end:
            self._queued[slot] = end
        else:
            self._has_graphs = True
        in_use((tensor,), stream)
        return _Hop(stream, slot, end)

    def _explain(self, peer: int) -> str:
        complaint, rank = self._watch.complaints[peer], self.mailbox.rank
        label = complaint.label
        name, way = ("send", "to") if label.sending else ("recv", "from")
        call = f"{name}({label.bytes} bytes, tag {label.tag}) {way} rank {peer}"
        if complaint.fault == Fault.PEER_GONE:
            return f"rank {peer} exited or closed the group while rank {rank} waited in {call}"
        return f"on rank {rank}, {call} timed out after {label.timeout_ns / 1e9:g} s on the GPU"


def _is_far_ahead(pool: Pool) -> bool:
    return (len(pool.busy) - 2) * pool.slot_bytes > _AHEAD_BYTES


class _GpuSend(Send):
    def __init__(self, gpu: GpuMessages, message: Message, serial: int, hop: _Hop, pool: Pool):
        super().__init__(gpu.mailbox, message, serial)
        self._gpu, self._hop, self._pool = gpu, hop, pool

    def wait(self) -> None:
        here = streams.current(self._gpu.index) is self._hop.stream
        if self._serial or not here or _is_far_ahead(self._pool):
            Transfer.wait(self)

    def join(self, seconds: float) -> bool:
        if not super().join(seconds):
            return False
        if seconds and _is_far_ahead(self._pool):
            self._gpu.pace(self._pool)
        self._gpu.follow(self._hop)
        return True

    def poll(self) -> bool:
        if self._gpu.has_run(self._hop):
            return super().join(0)
        self._post.check(self.message)
        return False


class _GpuReceive(Receive):
    def __init__(self, gpu: GpuMessages, message: Message):
        self._gpu, self._stream = gpu, streams.current(gpu.index)
        self._captured, self._ready = streams.is_capturing(), gpu.order.mark()
        self._hop: _Hop | None = None  # if a wait has landed it
        self._end: torch.cuda.Event | None = None  # if a poll has, or a copy follows the hop
        super().__init__(gpu.mailbox, message, None)

    def join(self, seconds: float) -> bool:
        if not self._has_arrived(seconds):
            return False
        gpu, stream = self._gpu, streams.current(self._gpu.index)
        with self._lock:
            if self._end is not None:
                stream.wait_event(self._end)
            elif self._hop is not None:
                gpu.follow(self._hop)
            elif streams.is_capturing() != self._captured:
                raise ValueError(
                    f"{self.message} was posted {'in' if self._captured else 'outside'} a graph "
                    "capture, so it must be waited for there"
                )
            else:
                if stream is not self._stream:
                    self._ready.wait(stream)
                self._land()
                if self._hop is None or self.message.direct_on is None:
                    self._end = stream.record_event()
        return self._fits()

    def poll(self) -> bool:
        """It lands the message only once that takes no wait, as it uses a stream that all share."""
        if not self._has_arrived(0):
            return False
        gpu, message = self._gpu, self.message
        source, _, on_gpu, note = self._native.outcome()
        with self._lock:
            if self._hop is None and self._end is None:
                if self._captured or not streams.has_passed(self._ready, gpu.device):
                    return False
                if on_gpu and note is not None and not gpu.is_filled(message, source, note):
                    self._check_source(source)
                    return False
                with streams.aside(gpu.device, None) as stream:
                    self._land()
                    self._end = stream.record_event()
        ran = self._hop is None or gpu.has_run(self._hop)
        if not ran:
            self._post.check(message)
        ended = self._end is None or self._captured or streams.has_passed(self._end, gpu.device)
        return ran and ended and self._fits()

    def _land(self) -> None:
        message = self.message
        source, nbytes, on_gpu, parcel = self._native.outcome()
        if on_gpu and parcel is not None:
            self._hop = self._gpu.land(message, source, nbytes, parcel, self._captured)
        elif self._captured:
            raise self._gpu.unlike(message, source)
        elif parcel:
            message.fill(torch.frombuffer(parcel, dtype=torch.uint8))

    def _check_source(self, source: int) -> None:
        """A rank may fill the slot and then leave, so the slot is looked at again."""
        note = self._native.outcome()[3]
        assert note is not None
        if self._post.gone(source) and not self._gpu.is_filled(self.message, source, note):
            raise self._post.lost(self.message, [source])

    def _fits(self) -> bool:
        self.source, nbytes, *_ = self._native.outcome()
        if nbytes != self.message.tensor.nbytes:
            raise self.message.misfit(self.source, nbytes)
        return True
