"""Runs calls on CPU tensors through shared memory."""

from __future__ import annotations

from collections.abc import Callable

import torch

from flagline.collectives import tiers
from flagline.collectives.board import Board, Lane
from flagline.collectives.engine import Prepared
from flagline.collectives.knobs import Knobs
from flagline.ipc.exchange import Exchange
from flagline.ipc.segment import HostScratch
from flagline.kernels.cpu import _native
from flagline.kernels.protocol import call as calls
from flagline.kernels.protocol.call import Call


class CpuEngine:
    def __init__(
        self,
        exchange: Exchange,
        board: Board,
        knobs: Knobs,
        error: Callable[[Call], Exception],
        purpose: str,
    ):
        self._board = board
        self._knobs = knobs
        self._error = error
        self._scratch = HostScratch(exchange, _native.SCRATCH_BYTES, purpose)
        self._channel = _native.Channel(
            exchange.index,
            self._scratch.addresses,
            board.addresses(Lane.CPU, board.address),
            exchange.timeout,
            calls.FIRST_EPOCH,
        )

    def prepare(self, call: Call) -> Prepared:
        shots = tiers.choose_cpu_shots(call, len(self._scratch.addresses), self._knobs)
        packed, salt, two_shot = call.pack(), call.salt(), shots == 2
        native, users, board = self._channel.run, self._board.users, self._board

        def run(source: torch.Tensor, destination: torch.Tensor) -> None:
            users.append(None)
            try:
                if board.closed or not native(
                    packed, salt, two_shot, source.data_ptr(), destination.data_ptr()
                ):
                    raise self._error(call)
            finally:
                users.pop()

        return Prepared(run, f"shared memory {tiers.name_form(shots)}")

    def close(self) -> None:
        self._scratch.close()
