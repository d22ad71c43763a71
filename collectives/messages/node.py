"""The messages of a group that is one node."""

from __future__ import annotations

import contextlib
import threading
from typing import TYPE_CHECKING

import torch

from flagline.collectives.config.knobs import Knobs
from flagline.collectives.engine import check_device
from flagline.collectives.intranode.workspace import Workspace
from flagline.collectives.messages.message import Message, Transfer
from flagline.collectives.messages.post import Post
from flagline.collectives.messages.transfers import CpuReceive, Send
from flagline.ipc.errors import CollectiveError

if TYPE_CHECKING:
    from flagline.collectives.messages.gpu import GpuMessages


class NodeMessages:
    """Making it takes no other rank and no memory. CarriedMessages has the same first methods."""

    def __init__(self, workspace: Workspace, knobs: Knobs):
        self._workspace, self._knobs = workspace, knobs
        self._post = Post(workspace)
        self._box = self._post.box
        self._gpu: GpuMessages | None = None
        self._lock = threading.Lock()
        workspace.host(self)

    def post(self, message: Message) -> Transfer:
        sending, tensor, peer, tag, _, direct_on = message
        if self._gpu is not None and direct_on == self._gpu.index:
            return self._gpu.post(message)
        if tensor.is_cuda:
            self._post.check(message)
            return self._on(tensor.device).post(message)
        if not sending:
            self._post.check(message)
            return CpuReceive(self._post, message, self._from_gpu)
        assert peer is not None
        buffer = message.buffer()
        request = peer, tag, buffer.data_ptr(), buffer.nbytes
        if (serial := self._box.send(*request)) < 0:
            serial = self._post.retry(message, serial, buffer.nbytes, self._box.send, *request)
        return Send(self._post, message, serial)

    def hold(self, count: float = 0) -> None:
        """No message holds up another, so a batch is only its messages."""

    def release(self) -> None:
        pass

    def pause(self, seconds: float) -> None:
        """Sleep, unless news comes sooner."""
        self._post.advance(None, seconds)

    def synchronize(self) -> None:
        if self._gpu is not None:
            with self._workspace.in_step():
                self._gpu.drain()

    def close(self) -> None:
        """What this rank has sent can still be received."""
        self._post.close()
        if self._gpu is not None:
            with self._workspace.in_step():
                self._gpu.close()

    # The rest is for the workspace.

    def look(self) -> bool:
        """A receive that no one is waiting for must still make room for the sender's next."""
        with contextlib.suppress(OSError, CollectiveError):  # it has failed the group
            self._post.advance(None, 0)
        self._box.tidy()
        return self._gpu is not None and self._gpu.look()

    def gave_up(self) -> bool:
        return self._gpu is not None and self._gpu.gave_up()

    def has_ended(self) -> bool:
        return self._box.close() and (self._gpu is None or self._gpu.has_ended())

    def free(self) -> None:
        self._post.free()
        if self._gpu is not None:
            self._gpu.free()

    def _on(self, device: torch.device) -> GpuMessages:
        if self._gpu is None:
            # Imported late: CPU jobs and `import flagline` should not pay for the CUDA bindings.
            from flagline.collectives.messages.gpu import GpuMessages

            with self._lock:
                self._gpu = self._gpu or GpuMessages(self._post, device, self._knobs)
        check_device(device, self._gpu.device, "messages")
        return self._gpu

    def _from_gpu(self, message: Message, source: int, nbytes: int, note: bytearray) -> None:
        if self._gpu is None and not torch.cuda.is_available():
            reason = f"rank {source} sent a CUDA tensor to rank {self._post.rank}, which has no GPU"
            raise self._post.fail(message, reason)
        gpu = self._gpu or self._on(torch.device("cuda", torch.cuda.current_device()))
        gpu.to_host(message, source, nbytes, note)
