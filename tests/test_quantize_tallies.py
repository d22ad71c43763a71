"""The tallies in which quantize_fp8's blocks find an amax, with the kernels emulated."""

import itertools

import pytest
import torch
from emulation import emulate, needs_compiler
from test_quantize import E4M3, E5M2, spread
from test_quantize_kernels import check

from flagline.kernels.quantize import tallies


@pytest.fixture(autouse=True)
def _none_taken(monkeypatch):
    monkeypatch.setattr(tallies, "_taken", {})
    monkeypatch.setattr(tallies, "_numbers", itertools.count())


def test_each_queue_keeps_a_tally_of_its_own_until_they_run_out(monkeypatch):
    monkeypatch.setattr(tallies, "_queue", lambda queue: queue)
    queues = list(itertools.product((0, 77), range(tallies.COUNT // 2 + 2)))
    for _ in range(2):
        assert list(map(tallies.pick, queues)) == [*range(tallies.COUNT), *[tallies.COUNT] * 4]


@needs_compiler
@pytest.mark.parametrize("tally", [0, tallies.COUNT - 1, tallies.COUNT])
def test_no_amax_outlives_its_launch(monkeypatch, tally):
    monkeypatch.setattr(tallies, "pick", lambda device: tally)
    for seed, (rows, size) in enumerate([(700, 100), (130, 1), (1, 0), (0, 1), (900, 0.01)]):
        x = (spread(rows, 256, reach=3) * size).bfloat16()
        with emulate(sms=1, seed=seed):
            check("cpu", "fp8", x, E5M2, torch.tensor(3.7), False)
            check("cpu", "fp8", x, E4M3, None, True)
