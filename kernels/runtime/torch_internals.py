"""torch's private names. Check this file and backend/compat.py against each new torch."""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import functools
import types
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d
from torch.autograd import profiler
from torch.utils import _python_dispatch, _pytree

from flagline.kernels.native import _native

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)  # no operation on these is overridden
EXTENSION_PATH = torch._C.__file__  # the library through which torch links NCCL
# Under the public function, which some models and torch's own fused matmuls go around.
SYMMETRIC_RENDEZVOUS = "torch._C._distributed_c10d:_SymmetricMemory.rendezvous"

_Callable = TypeVar("_Callable", bound=Callable[..., Any])

_autograd: Any = torch._C._autograd
_mode_count, _is_tracing = torch._C._len_torch_dispatch_stack, torch._C._is_tracing
_ABOVE_KERNELS = (
    torch._C.DispatchKeySet(torch._C.DispatchKey.ADInplaceOrView)
    .add(torch._C.DispatchKey.AutogradFunctionality)
    .add(torch._C.DispatchKey.AutogradOther)
    .add(torch._C.DispatchKey.AutogradNestedTensor)
    .add(torch._C.DispatchKey.AutocastCPU)
    .add(torch._C.DispatchKey.AutocastCUDA)
)


# Streams. torch.cuda's current_stream() and stream() would be much of a small call's host time, so
# these go to what they wrap.

# The driver's handle of a device's current stream. A CPU build of torch has none.
raw_stream: Any = getattr(torch._C, "_cuda_getCurrentRawStream", None)

is_capturing: Callable[[], bool] = torch._C._cuda_isCurrentStreamCapturing


def _current_stream(device: int) -> torch.cuda.Stream:
    return _stream(*torch._C._cuda_getCurrentStream(device))


_native.use_torch(torch.Tensor.__dlpack_c_exchange_api__, PLAIN_TYPES, _current_stream)
current_stream = _native.current_stream


def run_on_stream(stream: torch.cuda.Stream, call: Callable[..., object], *args: object) -> None:
    origin, device = current_stream(stream.device_index), torch._C._cuda_getDevice()
    _make_current(stream)
    try:
        call(*args)
    finally:
        _make_current(origin)
        if device != stream.device_index:
            # Unlike set_device, it makes no context on a GPU that this process has not used.
            torch._C._cuda_maybeExchangeDevice(device)


def device_future(stream: torch.cuda.Stream) -> Any:
    """One for tensors on the stream's device, of the type that NCCL's works give."""
    return torch._C.Future([stream.device])


@functools.lru_cache(maxsize=256)
def _stream(stream_id: int, device_index: int, device_type: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(
        stream_id=stream_id, device_index=device_index, device_type=device_type
    )


def _make_current(stream: torch.cuda.Stream) -> None:
    """It makes the stream's device current too."""
    torch._C._cuda_setStream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )


# Memory pools.


@functools.cache
def pool_allocator(allocate: int, free: int) -> Any:
    """What a MemPool takes, from the addresses of two C functions."""
    allocator = torch._C._cuda_customAllocator(allocate, free)
    # A pool's segments may outlive the pool, and this module at exit, and they call it to go.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(allocator))
    return allocator


# Copy-on-write memory.


def is_copy_on_write(tensor: torch.Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor))  # type: ignore[attr-defined]


def mark_copy_on_write(tensor: torch.Tensor) -> bool:
    """Whether it could: the memory must be from one of torch's own allocators."""
    try:
        torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return False
    return is_copy_on_write(tensor)


# The dispatcher and the profiler.


def schema_arguments(schema: str) -> list[Any]:
    return torch._C.parse_schema(schema).arguments


def is_profiling() -> bool:
    return profiler._is_profiler_enabled


@contextlib.contextmanager
def profiler_event(name: str, tensors: Sequence[torch.Tensor]) -> Iterator[None]:
    handle = _autograd._record_function_with_args_enter(name, *tensors)
    try:
        yield
    finally:
        _autograd._record_function_with_args_exit(handle)


def begin_profiler_event(name: str, tensors: Sequence[torch.Tensor]) -> Callable[[], None]:
    """Gives what ends it. A future carries the profiler's state to the thread that does so."""
    handle = _autograd._record_function_with_args_enter(name, *tensors)
    end: torch.futures.Future[None] = torch.futures.Future()
    with torch._C.DisableTorchFunctionSubclass():
        torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(handle, end)
    return lambda: end.set_result(None)


def is_intercepted() -> bool:
    """Whether a dispatch mode or a tracer has to see this thread's operators."""
    if _mode_count() or _is_tracing():
        return True
    # Modes that come before the dispatcher, as export's do, are on a stack of their own.
    return _python_dispatch._is_in_torch_dispatch_mode and bool(
        torch._ops._len_torch_dispatch_stack_pre_dispatch()
    )


# For the extension. While all of these are false, so are `is_intercepted` and `is_profiling`.
OBSERVERS = (
    (_mode_count, _is_tracing),
    (_python_dispatch, "_is_in_torch_dispatch_mode", profiler, "_is_profiler_enabled"),
)

# Whether this thread is inside a transform of torch.func, where even a new tensor is a wrapper.
is_transformed: Callable[[], bool] = torch._C._are_functorch_transforms_active


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether torch.func or functionalization has wrapped it, which its type does not show."""
    wrapped = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return wrapped or torch._is_functional_tensor(tensor)


def like_a_kernel() -> contextlib.AbstractContextManager[object]:
    """In it, operators escape autocast, and do not mark what they write as modified."""
    return torch._C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS)


def keep_in_order(operator: Any) -> None:
    """Compiled graphs then make every call of it, in the program's order, even if it is unused."""
    torch.library._register_effectful_op(operator, torch._library.effects.EffectType.ORDERED)
    torch.fx.node.has_side_effect(operator)


def mark_static(tensor: torch.Tensor) -> None:
    """torch.compile's CUDA graphs then use it in place, as they do a buffer. It imports nothing."""
    tensor._dynamo_static_input_type = "unguarded"  # type: ignore[attr-defined]


def keep_from_dynamo(target: _Callable) -> _Callable:
    """Keep torch.compile out of a function, or a class's methods, and all that they call.

    After a graph break it compiles the next Python frame that starts, even one that C++ started.
    Unlike torch.compiler.disable, this costs a call nothing.
    """
    frames: Any = torch._C._dynamo.eval_frame
    never = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for member in vars(target).values() if isinstance(target, type) else [target]:
        if isinstance(function := getattr(member, "fget", member), types.FunctionType):
            frames.set_code_exec_strategy(function.__code__, never)
            function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return target


# Process groups.


def group_store(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


class _Ranks(dict[int, int]):
    """Unlike a dict, it can be referred to weakly."""


def when_destroyed(group: dist.ProcessGroup, call: Callable[[], object]) -> None:
    """Makes destroy_process_group run `call`, even if its caller still holds the group.

    torch has no hook for that, but it then drops the only reference to the group's table of ranks.
    """
    tables = dist.distributed_c10d._world.pg_group_ranks
    if not isinstance(tables[group], _Ranks):
        tables[group] = _Ranks(tables[group])
    weakref.finalize(tables[group], call).atexit = False


def group_timeouts(group: dist.ProcessGroup) -> list[datetime.timedelta]:
    """Only a group's backends remember the timeout that it was made with."""
    backends: list[Any] = [group._get_backend(device) for device in group._device_types]
    return [backend.options._timeout for backend in backends if hasattr(backend, "options")]


def make_gloo(
    store: dist.Store, rank: int, size: int, timeout: datetime.timedelta, host: str | None
) -> Any:
    """With a `host`, it listens there alone and has one thread."""
    gloo: Any = dist.ProcessGroupGloo
    if host is None:
        return gloo(store, rank, size, timeout)
    options = gloo._Options()
    options._devices = [gloo.create_device(hostname=host, lazy_init=False)]
    options._timeout, options._threads = timeout, 1
    return gloo(store, rank, size, options)


def make_nccl(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(store, rank, size, options)


def nccl_group(nccl: Any, post: Callable[[], None]) -> Any:
    """The work of the messages that `post` starts, launched together."""
    nccl._start_coalescing()
    try:
        post()
    finally:
        work = nccl._end_coalescing()
    return work


def all_gather_call(backend: Any) -> tuple[Callable[..., Any], Any]:
    """A backend's method for one output tensor, and new options for it."""
    return backend._allgather_base, c10d.AllgatherOptions()


def reduce_scatter_call(backend: Any) -> tuple[Callable[..., Any], Any]:
    return backend._reduce_scatter_base, c10d.ReduceScatterOptions()


# Traced graphs and modules, for the integrations.

TO_COPY = torch.ops.aten._to_copy.default
tree_leaves = _pytree.tree_leaves


def argument_names(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments]


def has_state_dict_pre_hook(module: torch.nn.Module, hook: Callable[..., object]) -> bool:
    return hook in module._state_dict_pre_hooks.values()


# Symmetric memory and NCCL's windows, which the benchmarks time.


def nccl_communicator(group: dist.ProcessGroup, device: torch.device) -> int:
    """The ncclComm_t of a group that has made a call on the current device."""
    backend: Any = group._get_backend(device)
    return int(backend._comm_ptr())


def symmetric_floats(count: int, device: torch.device, group: str) -> tuple[torch.Tensor, Any]:
    """A buffer that the named group's ranks can all reach, and the handle that keeps it so."""
    from torch.distributed import _symmetric_memory

    buffer = _symmetric_memory.empty(count, dtype=torch.float32, device=device)
    return buffer, _symmetric_memory.rendezvous(buffer, group)  # type: ignore[arg-type]
