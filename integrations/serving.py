"""The groups that Flagline has taken over from a serving engine, from start-up to close.

Their calls are the functions in `collectives.operators`, which find a group by its name.
"""

from __future__ import annotations

import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import Store

from flagline.collectives import operators
from flagline.collectives.arguments import Timeout, parse_timeout
from flagline.collectives.context import Context
from flagline.collectives.intranode.group import IntranodeGroup
from flagline.integrations import hooks
from flagline.kernels.collectives.protocol.call import MAX_RANKS
from flagline.kernels.collectives.rmsnorm.plan import MOST_ROW_BYTES
from flagline.kernels.quantize.formats import FLOATS
from flagline.kernels.runtime.torch_internals import SYMMETRIC_RENDEZVOUS

# The engine's own watchdog names no rank, so a wait must end before that does.
_SHARE_OF_WATCHDOG = 0.8


class Engine(NamedTuple):
    log: logging.Logger  # under the engine's own, whose handlers show it
    switched_off: str  # its kernels that would otherwise take the calls
    fuses: str  # where the fused norm runs


class _Served(NamedTuple):
    context: Context
    engine: Engine
    step_timeout: float


_served: dict[str, _Served] = {}
_offered: set[str] = set()
_loading: set[str] = set()  # those whose ranks may still be minutes apart
_bypasses: set[hooks.Function] = set()  # those that the log has reported


def take_over(
    engine: Engine,
    name: str,
    place: tuple[Store, int, int, Timeout],
    device: torch.device,
    step_timeout: Timeout,
    watchdog: float | None,
) -> bool:
    """Serve the group if Flagline speeds it up. It is collective, and all ranks get one answer."""
    operators.check_free(name)
    _offered.add(name)
    context = Context(*place)
    if not isinstance(context.group, IntranodeGroup):
        context.close()
        if context.rank == 0:
            obstacle = f"it is not {MAX_RANKS} ranks or fewer on one host"
            engine.log.warning("Flagline leaves group %s to the engine: %s", name, obstacle)
        return False

    operators.named[name] = context
    seconds = min(parse_timeout(step_timeout), _SHARE_OF_WATCHDOG * (watchdog or float("inf")))
    _served[name] = _Served(context, engine, seconds)
    _loading.add(name)
    # The first calls load kernels and meet on the host, which no graph capture allows.
    row = torch.zeros(1, 8, dtype=torch.bfloat16, device=device)
    operators.all_reduce_rmsnorm(operators.all_reduce(row, name), row, row[0], 1.0, name)
    context.synchronize()
    hooks.wrap(SYMMETRIC_RENDEZVOUS, report_bypass)
    if context.rank == 0:
        engine.log.info(
            "Flagline serves group %s (%d ranks, %s): all-reduce, all-gather, reduce-scatter, and "
            "all-reduce with RMSNorm %s. Switched off: %s. Still the engine's: other groups, and "
            "this one's uneven gathers and scatters, broadcasts, all-to-alls, messages and direct "
            "torch.distributed calls",
            *(name, context.size, device.type, engine.fuses, engine.switched_off),
        )
    return True


def was_offered(name: str) -> bool:
    return name in _offered


def release(name: str) -> None:
    _loading.discard(name)
    if served := _served.pop(name, None):
        served.context.close()


def begin_steps() -> None:
    """The model is loaded. A graph keeps the timeout of its capture, so this comes before one."""
    while _loading:
        served = _served[_loading.pop()]
        served.context.set_timeout(served.step_timeout)


def check() -> None:
    """Raise if a call has failed. A replayed graph cannot, so this must precede any use of it."""
    for served in _served.values():
        served.context.check_failure()


def suspend(*names: str) -> None:
    """These groups, or all. Each rank made its groups in the same order."""
    for name in names or _served:
        try:
            _served[name].context.suspend()
        except NotImplementedError as cause:
            _served[name].engine.log.warning("Flagline cannot suspend group %s: %s", name, cause)


def resume(*names: str) -> None:
    for name in names or _served:
        _served[name].context.resume()


def can_fuse(x: Tensor, residual: Tensor | None, weight: Tensor | None) -> bool:
    """It never depends on the number of rows, so a row's bits do not either."""
    return (
        weight is not None
        and x.dtype in FLOATS
        and weight.dtype == x.dtype
        and (residual is None or (residual.dtype == x.dtype and residual.dim() == x.dim()))
        and weight.dim() == 1
        and weight.shape[0] * x.dtype.itemsize <= MOST_ROW_BYTES
    )


def report_bypass(original: hooks.Function, *arguments: Any, **keywords: Any) -> Any:
    """For a function that sets up a model's own collective kernel, which has no switch."""
    if _served and original not in _bypasses:  # some models call it in every step
        _bypasses.add(original)
        log = next(iter(_served.values())).engine.log
        log.warning("This call sets up a collective kernel that bypasses Flagline", stack_info=True)
    return original(*arguments, **keywords)
