"""Fixtures for tests that run on several ranks. This process never makes a CUDA context.

`ranks`, `fresh_ranks` and `doomed_ranks` each give `run(function, size, *args)`: see `Pool.run`.
"""

import contextlib

import pytest
import torch
from harness.cluster import Cluster
from harness.pool import Pool

_CLUSTER = Cluster()
_ON_REQUEST = ("soak", "sanitizer")  # markers whose tests run only if -m names them


def _on_gpu(item):
    return item.get_closest_marker("cuda") is not None


def _under_mps(item):
    return _on_gpu(item) and not {"ranks", "fresh_ranks"}.isdisjoint(item.fixturenames)


def pytest_generate_tests(metafunc):
    """A test runs on both devices, unless it is marked `cuda` or `cpu`."""
    if "device" not in metafunc.fixturenames:
        return
    marks = list(metafunc.definition.iter_markers())
    if any(mark.name == "parametrize" and "device" in mark.args[0] for mark in marks):
        return
    devices = {"cpu": "cpu", "cuda": pytest.param("cuda", marks=pytest.mark.cuda)}
    if only := [devices[mark.name] for mark in marks if mark.name in devices]:
        metafunc.parametrize("device", only[:1])
    else:
        metafunc.parametrize("device", devices.values() if torch.cuda.device_count() else ["cpu"])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    unasked = {name for name in _ON_REQUEST if name not in config.option.markexpr}
    dropped = [item for item in items if unasked & {mark.name for mark in item.iter_markers()}]
    config.hook.pytest_deselected(items=dropped)
    items[:] = [item for item in items if item not in dropped]
    # CPU tests, then all that share the MPS daemon, then those that need the GPU without it.
    items.sort(key=lambda item: (_on_gpu(item), _on_gpu(item) and not _under_mps(item)))
    if not torch.cuda.device_count():
        for item in filter(_on_gpu, items):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_runtest_setup(item):
    if _on_gpu(item) and not _under_mps(item):
        _CLUSTER.release("cuda")


def pytest_sessionfinish():
    try:
        _CLUSTER.release("cuda")
    finally:
        _CLUSTER.release("cpu")


@pytest.fixture(scope="session", autouse=True)
def _no_tuning_file(tmp_path_factory):
    """No test, and no process that one starts, reads or writes the developer's tuning file."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.delenv("FLAGLINE_TUNING_FILE", raising=False)
        yield


@pytest.fixture
def ranks(device):
    """The long-lived workers."""

    def run(*args, **options):
        __tracebackhide__ = True
        return _CLUSTER.pool(device).run(*args, **options)

    return run


@pytest.fixture
def fresh_ranks(device):
    """New processes for each run, with the extra variables in `environ`."""

    def run(*args, environ=None, **options):
        __tracebackhide__ = True
        pool = Pool(device, {**_CLUSTER.environ(device), **(environ or {})})
        try:
            return pool.run(*args, **options)
        finally:
            pool.close()
            if pool.broken:
                _CLUSTER.release(device)

    return run


@pytest.fixture
def doomed_ranks(device):
    """New processes that may be killed or stopped. They take turns on a GPU, outside MPS."""

    def run(*args, environ=None, **options):
        __tracebackhide__ = True
        with contextlib.closing(Pool(device, environ)) as pool:
            return pool.run(*args, **options)

    return run
