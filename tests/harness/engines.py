"""What the tests of the serving plug-ins share. The engines are imported in the ranks alone."""

import contextlib
import importlib.util
import logging

import pytest
import torch

from flagline.collectives import operators
from harness import reference

ENVIRON = {
    "FLAGLINE_SERVING": "1",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
}
LIMIT = 400  # seconds: an engine's first import compiles thousands of files


def needs(package):
    missing = importlib.util.find_spec(package) is None
    return pytest.mark.skipif(missing, reason=f"needs {package}: see .ci/engines")


def inputs_of(world, *shape, dtype=torch.bfloat16):
    """Every rank's. With three ranks, a sum in the engine's own order has other bits."""
    count = torch.Size(shape).numel()
    made = reference.make_inputs(world.seed(), world.size, count, dtype, world.device)
    return [each.view(shape) for each in made]


def context_of(name):
    return operators.named[name]


@contextlib.contextmanager
def logged(name):
    found, handler, log = [], logging.Handler(), logging.getLogger(name)
    handler.emit = lambda record: found.append(record.getMessage() + (record.stack_info or ""))
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield found
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
