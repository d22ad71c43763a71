"""Fixtures for tests that run on several ranks. This process never makes a CUDA context.

Each of the fixtures named `*ranks` gives `run(function, size, *args)`: see `Pool.run`.
"""

import contextlib
import os
import re
import sys
from pathlib import Path

import pytest
import torch
from harness import compile_ahead, nccl
from harness.cluster import Cluster, warm_up
from harness.compile_ahead import is_compile_check
from harness.gpu_parts import PARTS, is_in
from harness.pool import Pool

_TESTS = Path(__file__).parent
# `python -m pytest` puts the checkout on the path, where kernels/ hides a package of transformers'.
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != _TESTS.parent.resolve()]
_CLUSTER = Cluster()
# They run only if -m names them.
_ON_REQUEST = ("soak", "sanitizer", "frameworks", "vllm_cpu", "real_model")
# The files of `-m quick`: the main paths of each layer. It has 3 minutes, so a file must be named.
_QUICK = re.compile(
    r"/(config|fallback|measure|native|routing|runtime|emulation)/"
    r"|/test_backend(_(collectives|groups|modes|operators|sharding|shortcut))?\.py"
    r"|/test_(all_reduce_(reference|tensors)|collectives(_emulated)?|launch_path|messages|ops)\.py"
    r"|/test_(attention(_split)?|gemm(_dense)?|kernels|quantize|dispatch|moe(_checkpoint)?)\.py"
    r"|/test_(rmsnorm|multihost|mail|sockets|store|topology|wait|docs|released_interface)\.py"
)


def _on_gpu(item):
    return item.get_closest_marker("cuda") is not None


def _under_mps(item):
    fixtures = {"ranks", "fresh_ranks", "module_ranks"}
    return _on_gpu(item) and not fixtures.isdisjoint(item.fixturenames)


def _wanted(config, item):
    markers = {mark.name for mark in item.iter_markers()}
    if part := config.getoption("gpu_part", None):
        return is_in(part, item.path.relative_to(_TESTS).as_posix(), markers)
    return all(name in config.option.markexpr for name in markers.intersection(_ON_REQUEST))


def pytest_addoption(parser):
    parser.addoption("--gpu-part", choices=list(PARTS), help="run only this part of .ci/gpu")
    parser.addoption(
        "--torch-tests",
        default="",
        metavar="REGEX",
        help="of torch's own CPU tests, run only these",
    )
    parser.addoption("--stop-file", type=Path, help="start no more tests once this file exists")


def pytest_configure(config):
    config.addinivalue_line("markers", "nccl: NCCL carries its calls; its ranks are new processes")
    config.addinivalue_line("markers", "peer_access: the parts over host memory leave it out")
    if (part := config.getoption("gpu_part", None)) and PARTS[part].over_host:
        os.environ["FLAGLINE_TRANSPORT"] = "host"  # before any test's module is imported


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


def pytest_itemcollected(item):
    # torch.compile and NVRTC both take seconds.
    if _QUICK.search(item.nodeid) and not ("compile" in item.name or _on_gpu(item)):
        item.add_marker(pytest.mark.quick)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not _wanted(config, item)])
    items[:] = [item for item in items if _wanted(config, item)]
    items.sort(key=is_compile_check)
    # CPU tests, then all that share the MPS daemon, then those that need the GPU without it.
    items.sort(key=lambda item: (_on_gpu(item), _on_gpu(item) and not _under_mps(item)))
    if not torch.cuda.device_count():
        for item in filter(_on_gpu, items):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


def pytest_runtestloop(session):
    if not session.config.option.collectonly:
        compile_ahead.start(session)


def pytest_runtest_setup(item):
    if _on_gpu(item) and not _under_mps(item):
        _CLUSTER.release("cuda")


def pytest_runtest_teardown(item, nextitem):
    stop_file = item.config.getoption("stop_file", None)
    if nextitem and stop_file and stop_file.exists():
        item.session.shouldstop = "asked to stop, with tests left"


@pytest.hookimpl(trylast=True)  # after any fixture's pool has closed, as the daemon waits for it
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


@pytest.fixture(scope="session", autouse=True)
def _no_nccl_on_a_shared_gpu():
    """Only the tests marked `nccl` ask for it. The others expect the route through host memory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(nccl.SHARING, raising=False)
        yield


@pytest.fixture(autouse=True)
def _harness_for_scripts(request):
    """The sanitizer runs a test's file as a script, which must find the harness."""
    if request.node.get_closest_marker("sanitizer"):
        request.getfixturevalue("monkeypatch").setenv("PYTHONPATH", str(_TESTS), prepend=os.pathsep)


@pytest.fixture
def ranks(request, device):
    """The long-lived workers. NCCL reads its variables once in a process, so it gets new ones."""

    def run(function, size, *args, **options):
        __tracebackhide__ = True
        if not request.node.get_closest_marker("nccl"):
            return _CLUSTER.pool(device, size).run(function, size, *args, **options)
        with _CLUSTER.fresh_pool(device, nccl.environ(size)) as pool:
            warm_up(pool, size)
            return pool.run(function, size, *args, **options)

    return run


@pytest.fixture
def fresh_ranks(device):
    """New processes for each run, with the extra variables in `environ`."""

    def run(*args, environ=None, **options):
        __tracebackhide__ = True
        with _CLUSTER.fresh_pool(device, environ or {}) as pool:
            return pool.run(*args, **options)

    return run


@pytest.fixture(scope="module")
def _module_pools():
    """The open pools by device, and the stack that closes them."""
    with contextlib.ExitStack() as stack:
        yield {}, stack


@pytest.fixture
def module_ranks(_module_pools, device):
    """Workers that only this file's tests use. They start with the variables in `environ`."""
    pools, stack = _module_pools

    def run(function, size, *args, environ=None, **options):
        __tracebackhide__ = True
        if device not in pools or pools[device].broken:
            pools.clear()
            stack.close()
            pools[device] = stack.enter_context(_CLUSTER.fresh_pool(device, environ or {}))
            if size > 1:
                warm_up(pools[device], size)
        return pools[device].run(function, size, *args, **options)

    return run


@pytest.fixture
def doomed_ranks(device):
    """New processes that may be killed or stopped. They take turns on a GPU, outside MPS."""

    def run(*args, environ=None, **options):
        __tracebackhide__ = True
        with contextlib.closing(Pool(device, environ)) as pool:
            return pool.run(*args, **options)

    return run
