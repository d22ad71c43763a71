"""Runs an experts module of transformers from a packed copy of its weights.

Each rank works by itself. With expert parallelism transformers moves the tokens, and gives a slot
of another rank an id past this rank's experts, which to a dispatcher names none.
"""

from __future__ import annotations

import dataclasses
import threading
import weakref
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from flagline.integrations.transformers.changes import stamp
from flagline.integrations.transformers.weights import ModuleExperts, originals
from flagline.kernels.quantize.formats import FLOATS
from flagline.kernels.runtime.checks import check_tensor
from flagline.kernels.runtime.torch_internals import has_state_dict_pre_hook
from flagline.moe.dispatcher import ALONE, Dispatcher
from flagline.moe.experts import load_kernels
from flagline.moe.layer import DEFAULT_MAX_TOKENS
from flagline.moe.modules import SETTINGS, read_arithmetic
from flagline.moe.pipeline import replay_experts
from flagline.moe.weights import Packed, pack
from flagline.moe.workspaces import default_dispatcher

NAME = "flagline"

# Modules with equal sizes share a dispatcher, which lasts as long as any of them. They are not
# attributes, so that a model can still be copied and pickled.
_dispatchers: weakref.WeakKeyDictionary[nn.Module, dict[object, Dispatcher]]
_dispatchers = weakref.WeakKeyDictionary()
_one_call = threading.Lock()  # a dispatcher takes one at a time


@dataclasses.dataclass
class _Copy:
    packed: Packed
    hidden: int
    settings: list[object]
    stamps: dict[str, object] | None  # of the originals, or None if they were never watched


def forward(
    module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    x, weights = hidden_states, top_k_weights
    check_tensor("hidden_states", x, FLOATS)
    if torch.is_grad_enabled() and any(t.requires_grad for t in (x, weights, *module.parameters())):
        raise RuntimeError(
            f'experts_implementation="{NAME}" is for inference and has no backward pass; '
            "call the model under torch.no_grad() or torch.inference_mode()"
        )
    with _one_call:
        copy = _current(module)
        packed = copy.packed
        if x.device != packed.down.device:
            raise ValueError(
                f"hidden_states must be on {packed.down.device} with the experts, not {x.device}"
            )
        dispatcher = _dispatcher(module, copy, top_k_index.shape[-1])
        weights = weights if weights.dtype == torch.bfloat16 else weights.float()
        out = replay_experts(dispatcher, packed, None, x.bfloat16(), top_k_index, weights)
        return out.to(x.dtype)


def free_originals(model: nn.Module) -> None:
    """Quantize the experts of a model now, one module at a time, and drop their parameters.

    The model can then no longer be saved, moved or given a state_dict with experts.
    """
    modules: list[Any] = [module for module in model.modules() if _runs_here(module)]
    if not modules:
        raise ValueError(
            f"this {type(model).__name__} has no experts that Flagline runs; load a model whose "
            f'experts transformers lets one choose, with experts_implementation="{NAME}"'
        )
    if any(
        kind.__name__.startswith(("FSDP", "FullySharded")) for kind in map(type, model.modules())
    ):
        raise ValueError("FSDP keeps its own hold on this model's weights, so they cannot be freed")
    for module in modules:
        with _one_call:
            _current(module, last=True)
            for name, tensor in originals(module).items():
                setattr(module, name, nn.Parameter(tensor.new_empty(0), requires_grad=False))
        if not has_state_dict_pre_hook(module, _refuse_to_save):
            module.register_state_dict_pre_hook(_refuse_to_save)


def _runs_here(module: Any) -> bool:
    return hasattr(module, "is_concatenated") and module.config._experts_implementation == NAME


def _refuse_to_save(module: nn.Module, prefix: str, keep_vars: bool) -> None:
    if not all(tensor.numel() for tensor in originals(module).values()):
        _gone(module)


def _gone(module: nn.Module) -> NoReturn:
    raise RuntimeError(
        f"free_originals has dropped the weights of this {type(module).__name__}; "
        "load the model again, or assign all of them anew"
    )


def _current(module: Any, last: bool = False) -> _Copy:
    """The copy, made again if the weights have changed. After the `last`, they are freed."""
    copy: _Copy | None = getattr(module, "_flagline", None)
    tensors, settings = originals(module), [getattr(module, name, None) for name in SETTINGS]
    freed = [not tensor.numel() for tensor in tensors.values()]
    if any(freed):
        if copy is None or not all(freed):
            _gone(module)
    else:
        if any(tensor.is_meta for tensor in tensors.values()):
            raise ValueError(f"this {type(module).__name__} is on the meta device; load it first")
        watched = copy is not None or not last
        stamps = {name: stamp(name, x) for name, x in tensors.items()} if watched else None
        if copy is None or stamps != copy.stamps:
            source = ModuleExperts(module, tensors, read_arithmetic(module))
            copy = module._flagline = None  # two copies may not fit
            copy = module._flagline = _Copy(_quantize(source), source.hidden, settings, stamps)
    if settings != copy.settings:
        copy.packed = copy.packed._replace(arithmetic=read_arithmetic(module))
        copy.settings = settings
    return copy


def _quantize(source: ModuleExperts) -> Packed:
    on_gpu = source.device.type == "cuda"
    if on_gpu and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("the experts are not quantized yet; run the model once before a capture")
    with torch.inference_mode(False), torch.no_grad():
        packed = pack(source, range(source.count), source.count, source.device)
    load_kernels(packed)
    if on_gpu:  # later calls may be on any stream
        torch.cuda.current_stream(source.device).synchronize()
    return packed


def _dispatcher(module: nn.Module, copy: _Copy, top_k: int) -> Dispatcher:
    packed = copy.packed
    settings = {"hidden": copy.hidden, "experts": len(packed.down), "top_k": top_k}
    settings["power_of_two"] = packed.arithmetic.power_of_two
    key, known = (packed.down.device, *settings.values()), _dispatchers.setdefault(module, {})
    if key not in known:
        with default_dispatcher(
            ALONE, packed.down.device, **settings, max_tokens=DEFAULT_MAX_TOKENS
        ) as made:
            known[key] = made
    return known[key]
