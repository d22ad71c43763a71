"""Collectives over host shared memory. exchange.h holds the protocol."""

from collections.abc import Sequence

SCRATCH_BYTES: int
"""The size of each rank's shared segment, which must start zero-filled and 128-byte aligned."""

def instruction_set() -> str:
    """The vector instructions that a new channel reduces with: baseline, avx2 or avx512."""

def _instruction_sets() -> list[str]:
    """For tests: the instruction sets that this CPU supports, slowest first."""

def _use_instruction_set(name: str, /) -> None:
    """For tests: choose the instruction set of the channels made from now on."""

class Channel:
    """One rank's end of a group of 2 to 8 ranks.

    `scratch` has the address of each rank's segment, and `board` those of call.h's Board. The
    caller keeps them all mapped until every `run` has returned. `timeout` bounds each wait, in
    seconds.
    """

    def __init__(
        self,
        rank: int,
        scratch: Sequence[int],
        board: tuple[int, int, int],
        timeout: float,
        first_epoch: int,
    ) -> None: ...
    def run(self, call: bytes, salt: int, two_shot: bool, src: int, dst: int, /) -> bool:
        """Run a packed Call on contiguous memory, without the GIL.

        `salt` is a 64-bit hash of the call. `src` and `dst` are equal or do not overlap.
        False means that this rank gave up: its report says why, the group is marked as failed,
        and a float `dst` is full of NaN. An exception from a signal handler gives up likewise.
        A call that raises ValueError or TypeError for its arguments changes nothing.
        """
