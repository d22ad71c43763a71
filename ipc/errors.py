"""The error of a group that can no longer work together."""

import torch.distributed as dist


class CollectiveError(dist.DistBackendError):
    """A rank is dead, late or in another call, or start-up failed.

    The communicator that raised it raises it on every later call, and can still be closed.
    """

    __module__ = "flagline"


def name_ranks(ranks: list[int]) -> str:
    """Spell out "rank" each time, so that a log search for one rank finds the line."""
    return ", ".join(f"rank {rank}" for rank in ranks)
