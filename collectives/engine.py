"""What the communicator needs from each way of moving bytes."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch


class Prepared(NamedTuple):
    """One call with every choice made, to be run any number of times."""

    # (source, destination): contiguous, and the same memory or apart. Raises CollectiveError.
    run: Callable[[torch.Tensor, torch.Tensor], None]
    method: str
    blocks: int = 0


def _copy(source: torch.Tensor, destination: torch.Tensor) -> None:
    if source.data_ptr() != destination.data_ptr():
        with torch.inference_mode():
            destination.view(-1).copy_(source.view(-1))


# Every collective of one rank.
ALONE = Prepared(_copy, "copy")
