from collections.abc import Sequence

SCRATCH_BYTES: int

def instruction_set() -> str: ...

class Channel:
    def __init__(
        self,
        rank: int,
        scratch: Sequence[int],
        board: tuple[int, int, int],
        timeout: float,
        first_epoch: int,
    ) -> None: ...
    def run(self, call: bytes, salt: int, two_shot: bool, src: int, dst: int) -> bool: ...
    def run_uneven(
        self,
        call: bytes,
        salt: int,
        send: Sequence[tuple[int, int]],
        receive: Sequence[tuple[int, int]],
    ) -> bool: ...
