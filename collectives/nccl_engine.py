"""Hands calls to NCCL, where the GPUs have no peer access or a knob asks for it."""

from __future__ import annotations

import datetime
from typing import Any

import torch
import torch.distributed as dist

from flagline.collectives.engine import ALONE, Prepared
from flagline.ipc.exchange import Exchange
from flagline.kernels.protocol.call import Call, Op

_MISSING_DTYPES = (torch.int16, torch.uint16, torch.uint32, torch.uint64)


class NcclEngine:
    def __init__(self, exchange: Exchange):
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = datetime.timedelta(seconds=exchange.timeout)
        self._backend: Any = dist.ProcessGroupNCCL(
            exchange.store, exchange.index, len(exchange.members), options
        )

    def prepare(self, call: Call) -> Prepared:
        if call.op in (Op.BAND, Op.BOR, Op.BXOR) or call.dtype in _MISSING_DTYPES:
            raise ValueError(
                f"{call} has to go to NCCL here, which has no bitwise operations and no "
                f"{', '.join(map(str, _MISSING_DTYPES))}"
            )
        options = dist.AllreduceOptions()
        options.reduceOp = getattr(dist.ReduceOp, call.op.name)
        options.asyncOp = False

        def run(source: torch.Tensor, destination: torch.Tensor) -> None:
            ALONE.run(source, destination)
            if work := self._backend.allreduce([destination], options):
                work.wait()

        return Prepared(run, "NCCL")

    def close(self) -> None:
        self._backend.shutdown()
