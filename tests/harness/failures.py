"""What the tests of failures share."""

import pytest
import torch

import flagline
from harness.cases import check

TIMEOUT = 1.5
SLACK = 2.5  # seconds, for a busy machine to notice


def warm_communicator(world, timeout=TIMEOUT, **knobs):
    comm = world.communicator(timeout=timeout, **knobs)
    world.meet()
    check(world, comm, 8)
    world.meet()
    return comm


def expect_still_failed(world, comm):
    x = torch.ones(8, device=world.device)
    for later_call in (lambda: comm.all_reduce(x), comm.barrier, comm.synchronize):
        with pytest.raises(flagline.CollectiveError):
            later_call()
