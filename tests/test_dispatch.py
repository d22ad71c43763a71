"""Dispatch and combine as a user calls them, on the CPU and on a GPU."""

import pytest
from harness.dispatch import ROUTINGS, check, dispatcher


def every_routing(world, hidden, experts, top_k, most):
    d = dispatcher(world, hidden=hidden, experts=experts, top_k=top_k, max_tokens=most)
    assert (d.rank, d.size, d.capacity) == (world.rank, world.size, world.size * most * top_k)
    for routing in ROUTINGS:
        check(world, d, [most] * world.size, routing)
        check(world, d, [(0, most, 1, most // 3)[r % 4] for r in range(world.size)], routing)
    check(world, d, [0] * world.size)
    check(world, d, [1] * world.size)
    d.synchronize()


@pytest.mark.parametrize(
    ("size", "hidden", "experts", "top_k", "most"),
    [
        (1, 656, 128, 8, 150),  # a part of a block of scales; more slots than one block counts
        (1, 16, 1024, 32, 9),  # every limit
        (2, 1024, 7, 11, 100),  # an uneven split; more rows than a lane has in flight
        (3, 144, 2, 1, 5),  # a rank with no expert
        (8, 128, 61, 2, 7),
    ],
)
def test_every_row_and_sum_has_the_right_bits(ranks, size, hidden, experts, top_k, most):
    ranks(every_routing, size, hidden, experts, top_k, most, backend="gloo" if size > 1 else None)
