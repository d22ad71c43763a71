"""The collective kernels of one group size: their sources, and which one runs a call."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from flagline.kernels import driver
from flagline.kernels.compiler import Source, compile_cubins
from flagline.kernels.protocol.call import Call, Op
from flagline.kernels.protocol.layout import Probe
from flagline.kernels.protocol.tier import Tier

_ANY = "AnyReduction"
_FLOAT_SUMS = {
    torch.float16: "FloatSum<Dtype::kFloat16>",
    torch.bfloat16: "FloatSum<Dtype::kBfloat16>",
    torch.float32: "FloatSum<Dtype::kFloat32>",
}


def sources(ranks: int) -> dict[str, Source]:
    """Separate modules, so that they compile in parallel; the slowest comes first."""
    size = ("FLAGLINE_RANKS", str(ranks))
    return {
        reducer: Source("all_reduce/all_reduce.cu", (size, ("FLAGLINE_REDUCER", reducer)))
        for reducer in (_ANY, *_FLOAT_SUMS.values())
    } | {"probe": Source("protocol/probe.cu")}


class Library:
    """Every kernel that a group can need, loaded before any rank can spin on one."""

    def __init__(self, device: int, ranks: int, cache_dir: Path):
        major, minor = torch.cuda.get_device_capability(device)
        if major < 8:
            raise RuntimeError(
                f"{torch.cuda.get_device_name(device)} has compute capability {major}.{minor}; "
                "Flagline's collectives need 8.0 or newer"
            )
        self.launches_early = major >= 9
        self._device = device
        named = sources(ranks)
        compiled = compile_cubins(list(named.values()), f"sm_{major}{minor}", cache_dir)
        cubins = dict(zip(named, compiled, strict=True))
        self._probe = driver.load_kernel(device, cubins.pop("probe"), "write_word")
        self._kernels = {
            (reducer, tier, shots): driver.load_kernel(
                device, cubin, f"all_reduce_{shots}_{tier.value}"
            )
            for reducer, cubin in cubins.items()
            for tier in Tier
            for shots in (1, 2)
        }

    def kernel(self, call: Call, tier: Tier, shots: int) -> tuple[Any, bool]:
        """The kernel, and whether its reducer is inline."""
        reducer = _FLOAT_SUMS.get(call.dtype, _ANY) if call.op in (Op.SUM, Op.AVG) else _ANY
        return self._kernels[reducer, tier, shots], reducer != _ANY

    def write_word(self, address: int, value: int, stream: int) -> None:
        driver.Launcher(self._device, self._probe, 1, 1, Probe(address, value))(stream)
