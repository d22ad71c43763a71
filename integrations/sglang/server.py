"""The hooks in SGLang's layers and scheduler: fused norms, rival kernels, failures and sleep."""

from __future__ import annotations

import importlib.util
import logging
import sys
from typing import Any

from torch import Tensor

from flagline.integrations import hooks, serving

_FUSION = "sglang.srt.layers.flashinfer_comm_fusion"
_RUNNER = "sglang.srt.model_executor.model_runner"
_SCHEDULER = "sglang.srt.managers.scheduler"
_PARTS = "sglang.srt.managers.scheduler_components"
_KERNELS = "sglang.srt.distributed.device_communicators"

log = logging.getLogger("sglang.flagline")

_get_parallel: Any = None
_after_experts: Any = None
_shards_take_turns: Any = None
_refused: set[str] = set()


def check_modules() -> None:
    """`install` goes by these names, so it would skip in silence one that had moved."""
    for module in (_RUNNER, _SCHEDULER):
        try:
            found = importlib.util.find_spec(module)
        except ModuleNotFoundError:
            found = None
        if found is None:
            raise hooks.moved(module, "does not exist")


def install() -> None:
    """A program that uses SGLang's groups alone has not loaded the rest, and may be unable to."""
    if {_RUNNER, _SCHEDULER} & sys.modules.keys():  # a scheduler loads its runner after its groups
        _hook_layers()
    if _SCHEDULER in sys.modules:
        _hook_scheduler()


def _hook_layers() -> None:
    global _get_parallel, _after_experts
    _get_parallel = hooks.find("sglang.srt.runtime_context:get_parallel")
    _after_experts = hooks.find("sglang.srt.layers.moe.utils:post_experts_reduction_group")
    hooks.wrap(f"{_FUSION}:flashinfer_allreduce_residual_rmsnorm", _fused_norm)
    hooks.wrap(f"{_FUSION}:ensure_workspace_initialized", _workspace)
    hooks.wrap(f"{_FUSION}:FlashInferWorkspaceManager.initialize", serving.report_bypass)
    hooks.wrap(f"{_FUSION}:uses_cutedsl_ar_fusion", _refuse_cutedsl)
    add_norm = "sglang.srt.layers.layer_boundary.residual.add_norm"
    hooks.wrap(f"{add_norm}:flashinfer_ar_fusion_applies", _fuses)
    # Their waits have no deadline, so a lost rank would hang the step before it could be named.
    gatherer = f"{_KERNELS}.triton_symm_mem_ag:MultimemAllGatherer.__init__"
    hooks.find(gatherer, ["enabled"])
    hooks.wrap(gatherer, _no_multicast_gather)
    hooks.wrap(f"{_KERNELS}.symm_workspace:request_group_workspace", _no_lease)


def _hook_scheduler() -> None:
    global _shards_take_turns
    _shards_take_turns = hooks.find("sglang.srt.runtime_context:is_control_broadcast_local")
    hooks.wrap(f"{_SCHEDULER}:Scheduler.run_batch", _step)
    hooks.wrap(f"{_SCHEDULER}:Scheduler.process_batch_result", _step)
    hooks.wrap(f"{_PARTS}.output_streamer:SchedulerOutputStreamer.stream_output", _send)
    prefill = "sglang.srt.disaggregation.prefill:SchedulerDisaggregationPrefillMixin"
    hooks.wrap(f"{prefill}.send_kv", _send)  # the first token goes with the last of the cache
    updater = f"{_PARTS}.weight_updater:SchedulerWeightUpdaterManager"
    hooks.wrap(f"{updater}.release_memory_occupation", _follow_weights)
    hooks.wrap(f"{updater}.resume_memory_occupation", _follow_weights)


def _served_group(use_attn_tp_group: bool) -> Any:
    group = _get_parallel().attn_tp_group if use_attn_tp_group else _after_experts()
    return group if hasattr(group, "flagline_name") else None


def _fused_norm(
    original: hooks.Function,
    input_tensor: Tensor,
    residual: Tensor,
    weight: Tensor,
    eps: float = 1e-6,
    *,
    use_attn_tp_group: bool = True,
    **tuning: Any,
) -> Any:
    group = _served_group(use_attn_tp_group)
    if group is None:
        return original(
            input_tensor, residual, weight, eps, use_attn_tp_group=use_attn_tp_group, **tuning
        )
    return group.fused_allreduce_rmsnorm(input_tensor, residual, weight, eps) or (None, None)


def _workspace(
    original: hooks.Function, *arguments: Any, use_attn_tp_group: bool = True, **keywords: Any
) -> Any:
    if _served_group(use_attn_tp_group) is not None:
        return False
    return original(*arguments, use_attn_tp_group=use_attn_tp_group, **keywords)


def _no_multicast_gather(
    original: hooks.Function, *arguments: Any, enabled: bool = True, **keywords: Any
) -> None:
    """Every model gathers its logits through one. Disabled, it calls the group's all-gather."""
    enabled = enabled and not hasattr(_get_parallel().tp_group, "flagline_name")
    original(*arguments, enabled=enabled, **keywords)


def _no_lease(original: hooks.Function, coordinator: Any, request: Any) -> Any:
    """Each kernel that asks takes None to mean that it must use the group's collectives."""
    if not hasattr(coordinator, "flagline_name"):
        return original(coordinator, request)
    if coordinator.rank_in_group == 0 and request.owner not in _refused:
        _refused.add(request.owner)
        log.info("Flagline switches off SGLang's collective kernel %r", request.owner)
    return None


def _refuse_cutedsl(original: hooks.Function) -> bool:
    if original():
        raise hooks.CannotServe(
            "--flashinfer-allreduce-fusion-backend cutedsl would bypass Flagline; give it auto"
        )
    return False


def _fuses(original: hooks.Function, batch_size: int) -> Any:
    """SGLang stops fusing at FlashInfer's limit, and a row's bits would change there."""
    if _served_group(True) is None or _served_group(False) is None:
        return original(batch_size)
    return original(1) and batch_size > 0


def _step(original: hooks.Function, *arguments: Any, **keywords: Any) -> Any:
    serving.begin_steps()
    result = original(*arguments, **keywords)
    serving.check()
    return result


def _send(original: hooks.Function, *arguments: Any, **keywords: Any) -> Any:
    serving.check()
    return original(*arguments, **keywords)


def _follow_weights(original: hooks.Function, self: Any, *arguments: Any, **keywords: Any) -> Any:
    """No step can run while the weights are released, so the scratch goes and comes with them."""
    result = original(self, *arguments, **keywords)
    if not (self.memory_saver_adapter.enabled and "weights" in self.offload_tags):
        serving.resume()
    elif _shards_take_turns():
        # The other shards would be waiting for this one in their own step, and never suspend.
        log.warning("Flagline keeps its scratch, as the attention shards do not sleep together")
    else:
        serving.suspend()
    return result
