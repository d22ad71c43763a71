"""Puts Flagline's fused norm wherever vLLM fuses an all-reduce with the RMSNorm after it."""

from __future__ import annotations

import operator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from vllm import envs
from vllm.distributed import get_tp_group
from vllm.platforms import current_platform

from flagline.collectives import operators
from flagline.integrations import hooks, serving
from flagline.kernels.runtime import torch_internals

_PASSES = "vllm.compilation.passes.pass_manager"
_FLASHINFER = "vllm.distributed.device_communicators.flashinfer_all_reduce"
_Pass: Any = hooks.find("vllm.compilation.passes.inductor_pass:InductorPass")

hooks.find("vllm.ir.ops:rms_norm")  # importing it defines the operators
hooks.find("vllm.ir.ops:fused_add_rms_norm")
_NORMS = (torch.ops.vllm_ir.rms_norm.default, torch.ops.vllm_ir.fused_add_rms_norm.default)
# On a CPU vLLM has Dynamo trace the communicator, and so reach Flagline's operator.
_SUMS = (torch.ops.vllm.all_reduce.default, torch.ops.flagline.all_reduce.default)
_CASTS = (torch.ops.prims.convert_element_type.default, torch_internals.TO_COPY)

_groups: set[str] = set()  # whose sums are fused


def install(name: str, fuses: bool) -> None:
    """FlashInfer's fusion goes off even if Flagline's does not come on."""
    if fuses:
        _groups.add(name)
    # vLLM loads a cached graph without asking the passes, and its key leaves out the hosts. So a
    # graph with Flagline's operators could reach a group that Flagline has left to vLLM.
    envs.environment_variables["FLAGLINE_COMPILE_PASS"] = FusedNormPass().uuid
    hooks.wrap(f"{_PASSES}:PostGradPassManager.configure", _configure)
    if current_platform.is_cuda():
        hooks.find(f"{_PASSES}:AllReduceFusionPass")
    # Models that vLLM does not compile call these.
    hooks.wrap("vllm.models.common.ops.fused_allreduce_rms_norm:fused_allreduce_rms_norm", _norm)
    gemma = "fused_allreduce_gemma_rms_norm"
    hooks.wrap(f"vllm.model_executor.layers.{gemma}:{gemma}", _gemma_norm)
    # Every other use of FlashInfer's all-reduce takes None to mean that it cannot run.
    hooks.wrap(f"{_FLASHINFER}:get_fi_ar_workspace", _no_workspace)
    hooks.wrap(f"{_FLASHINFER}:get_fi_ar_quant_workspace", _no_workspace)


def _configure(original: hooks.Function, self: Any, config: Any) -> None:
    """On a GPU vLLM itself orders the pass, in place of its own, even where that one is off."""
    on_gpu = current_platform.is_cuda()
    with (
        mock.patch(f"{_PASSES}.AllReduceFusionPass", lambda _: FusedNormPass(), create=True),
        mock.patch.object(config.compilation_config.pass_config, "fuse_allreduce_rms", on_gpu),
    ):
        original(self, config)
    if not any(isinstance(each, FusedNormPass) for each in self.passes):
        self.add(FusedNormPass())


def _no_workspace(original: hooks.Function, *arguments: Any, **keywords: Any) -> None:
    return None


def _norm(original: hooks.Function, hidden_states: Tensor, residual: Any, norm: Any) -> Any:
    if getattr(norm, "variance_size_override", None) is not None:
        return original(hidden_states, residual, norm)
    return _fuse(original, hidden_states, residual, norm, 0.0)


def _gemma_norm(original: hooks.Function, hidden_states: Tensor, residual: Any, norm: Any) -> Any:
    return _fuse(original, hidden_states, residual, norm, 1.0)


def _fuse(unfused: hooks.Function, x: Tensor, residual: Any, norm: Any, offset: float) -> Any:
    name, weight = get_tp_group().unique_name, norm.weight
    if name in _groups and weight.device == x.device and serving.can_fuse(x, residual, weight):
        return operators.all_reduce_rmsnorm(
            x, residual, weight, norm.variance_epsilon, name, offset
        )
    return unfused(x, residual, norm)


class FusedNormPass(_Pass):  # type: ignore[misc]
    """It applies to every number of tokens, so that no batch size has other bits."""

    def uuid(self) -> str:
        sources = type(self), _fuse_node, _split_gain, serving.can_fuse
        return str(self.hash_source(*sources, *sorted(_groups)))

    def __call__(self, graph: fx.Graph) -> None:
        for node in list(graph.nodes):
            if node.target in _NORMS:
                _fuse_node(graph, node)


def _arguments(node: fx.Node) -> dict[str, Any]:
    names = torch_internals.argument_names(node.target)
    return dict(zip(names, node.args, strict=False)) | node.kwargs


def _value(node: fx.Node | None) -> Any:
    return None if node is None else node.meta["val"]


def _fuse_node(graph: fx.Graph, norm: fx.Node) -> None:
    given = _arguments(norm)
    total, residual = given["x"], given.get("x_residual")
    if residual is not None and total.target not in _SUMS:
        total, residual = residual, total
    if total.target not in _SUMS or given.get("variance_size") is not None or total is residual:
        return
    x, name = _arguments(total).values()
    weight, offset = _split_gain(given["weight"])
    # Without a residual the fused call's second result is the sum, for its other users. Inductor
    # may have moved those ahead of the norm.
    first = min(total.users)
    if weight is None or not weight < first or (residual is not None and len(total.users) > 1):
        return
    if not (name in _groups and serving.can_fuse(*map(_value, (x, residual, weight)))):
        return
    if not all(each.is_contiguous() for each in torch_internals.tree_leaves(_value(norm))):
        return  # later views of the result count on its strides

    fused = torch.ops.flagline.all_reduce_rmsnorm.default
    with graph.inserting_before(first):
        both = graph.call_function(fused, (x, residual, weight, given["epsilon"], name, offset))
        if residual is not None:
            both.meta["val"] = _value(norm)
            norm.replace_all_uses_with(both)
        else:
            both.meta["val"] = _value(norm), _value(total)
            for index, old in enumerate((norm, total)):
                new = graph.call_function(operator.getitem, (both, index))
                old.replace_all_uses_with(new, propagate_meta=True)
    graph.erase_node(norm)
    graph.erase_node(total)


def _split_gain(gain: fx.Node | None) -> tuple[fx.Node | None, float]:
    """Gemma's norms scale by `weight.float() + 1`, which the kernel works out itself."""
    if gain is not None and gain.target is torch.ops.aten.add.Tensor and not gain.kwargs:
        cast, offset = gain.args
        is_widened = isinstance(cast, fx.Node) and cast.target in _CASTS
        if is_widened and isinstance(offset, float) and _value(gain).dtype == torch.float32:
            return cast.args[0], offset  # type: ignore[union-attr,return-value]
    return gain, 0.0
