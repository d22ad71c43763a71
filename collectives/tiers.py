"""Which protocol and form a call takes. Every input here is equal on all ranks."""

from __future__ import annotations

from typing import NamedTuple

from flagline.collectives.knobs import Knobs
from flagline.kernels.protocol.call import Call
from flagline.kernels.protocol.tier import Tier

# By group size, the largest all-reduce that takes one shot. Two ranks send the same bytes either
# way; more ranks send n/2 times as many in one shot, which only pays while latency dominates.
_CUDA_ONE_SHOT_BYTES = {2: 1 << 20, 3: 256 << 10, 4: 128 << 10} | dict.fromkeys(
    range(5, 9), 64 << 10
)
_CPU_ONE_SHOT_BYTES = {2: 1 << 20, 3: 128 << 10, 8: 16 << 10} | dict.fromkeys(range(4, 8), 32 << 10)


class Choice(NamedTuple):
    tier: Tier
    shots: int

    def __str__(self) -> str:
        return f"{self.tier.value} {name_form(self.shots)}"


def name_form(shots: int) -> str:
    return "one-shot" if shots == 1 else "two-shot"


def choose_cuda(call: Call, size: int, knobs: Knobs, whole_lines: bool) -> Choice:
    """`whole_lines` says that a 128-byte store reaches every peer whole, as LL128 needs."""
    if knobs.tier is not None:
        tier = knobs.tier
    elif whole_lines and call.nbytes <= knobs.ll128_ar_threshold:
        tier = Tier.LL128
    elif knobs.warpsync and call.nbytes <= knobs.warpsync_threshold:
        tier = Tier.WARPSYNC
    else:
        tier = Tier.BULK
    return Choice(tier, knobs.shots or (1 if call.nbytes <= _CUDA_ONE_SHOT_BYTES[size] else 2))


def choose_cpu_shots(call: Call, size: int, knobs: Knobs) -> int:
    return knobs.shots or (1 if call.nbytes <= _CPU_ONE_SHOT_BYTES[size] else 2)


def boundaries(knobs: Knobs, size: int) -> list[int]:
    """The byte counts after which an all-reduce may change its tier or form."""
    forms = {table[size] for table in (_CPU_ONE_SHOT_BYTES, _CUDA_ONE_SHOT_BYTES) if size in table}
    return sorted(forms | {knobs.ll128_ar_threshold, knobs.warpsync_threshold})
