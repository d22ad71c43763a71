"""The sends and receives that go through a node's mailbox, as far as the host sees them."""

from __future__ import annotations

import threading
from collections.abc import Callable

import torch

from flagline.collectives.messages.message import Message, Transfer
from flagline.collectives.messages.post import Post
from flagline.ipc import at_exit
from flagline.ipc.errors import CollectiveError

_LOOK_SECONDS = 1e-3  # no bell rings when a backlog shrinks


class Send(Transfer):
    """Its bytes have been copied. With a `serial`, it waits for the receiver to catch up."""

    def __init__(self, post: Post, message: Message, serial: int):
        self.message, self.source = message, message.peer
        self._post, self._serial = post, serial

    def wait(self) -> None:
        if self._serial:
            super().wait()

    def join(self, seconds: float) -> bool:
        if not self._serial:
            return True
        post, message = self._post, self.message
        assert message.peer is not None
        gone = post.gone(message.peer)  # read first: a rank may take the message and then leave
        if not post.box.is_complete(message.peer, self._serial):
            post.check(message)
            if gone:
                raise post.lost(message, gone)
            post.advance(None, min(seconds, _LOOK_SECONDS))  # the peer may be in the same wait
            return False
        self._serial = 0
        return True

    def expire(self) -> Exception:
        return self._post.fail(self.message, self.message.timed_out(self._post.rank))


class Receive(Transfer):
    """A receive that the mailbox matches. A subclass puts what arrives into the tensor."""

    def __init__(self, post: Post, message: Message, buffer: torch.Tensor | None):
        """The mailbox copies a CPU message into `buffer`, or without one into a parcel."""
        self.message, self.source = message, message.peer
        self._post, self._lock, self._landed = post, threading.Lock(), False
        self._native = post.box.expect(
            -1 if message.peer is None else message.peer,
            message.tag,
            0 if buffer is None else buffer.data_ptr(),
            message.tensor.nbytes,
            buffer is None,
            buffer,
        )

    def expire(self) -> Exception:
        error = self._post.fail(self.message, self.message.timed_out(self._post.rank))
        self._poison()
        return error

    def _has_arrived(self, seconds: float) -> bool:
        post, native = self._post, self._native
        if post.box.advance(native, seconds) or post.advance(native, 0):
            return True
        source = native.outcome()[0]
        gone = post.gone(None if source < 0 else source)
        if gone and post.advance(native, 0):  # a rank may send and then leave
            return True
        try:
            post.check(self.message)
            if gone:
                raise post.lost(self.message, gone)
        except CollectiveError:
            self._poison()
            raise
        return False

    def _poison(self) -> None:
        tensor = self.message.tensor
        if (tensor.is_floating_point() or tensor.is_complex()) and not at_exit.is_left_behind():
            with torch.inference_mode():
                tensor.fill_(torch.nan)


class CpuReceive(Receive):
    def __init__(self, post: Post, message: Message, from_gpu: Callable[..., None]):
        """`from_gpu(message, source, nbytes, note)` takes a message that was a CUDA tensor."""
        self._buffer = message.buffer()
        self._from_gpu = from_gpu
        super().__init__(post, message, self._buffer)

    def join(self, seconds: float) -> bool:
        if not self._has_arrived(seconds):
            return False
        message, buffer = self.message, self._buffer
        self.source, nbytes, on_gpu, note = self._native.outcome()
        fits = nbytes == buffer.nbytes
        if on_gpu or buffer is not message.tensor:
            with self._lock:
                if on_gpu and not self._landed:
                    self._from_gpu(message, self.source, nbytes, note)
                elif fits and not self._landed:
                    message.fill(buffer)
                self._landed = True
        if not fits:
            raise message.misfit(self.source, nbytes)
        return True
