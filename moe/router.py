"""From tokens to their experts: the router's product, and then the top-k kernel."""

from __future__ import annotations

import torch
from torch import Tensor

from flagline.kernels.quantize.formats import FLOATS
from flagline.kernels.routing import ops
from flagline.kernels.routing.rule import Routing
from flagline.moe.weights import check_shape, check_weight


def check_router(routing: Routing, hidden: int, router: Tensor | None, bias: Tensor | None) -> None:
    if router is not None:
        check_weight("router", router, FLOATS)
        check_shape("router", router, (routing.experts, hidden))
    if bias is not None:
        if router is None or routing.scoring != "sigmoid":
            raise ValueError("a bias needs a router, and a routing whose scoring is 'sigmoid'")
        check_weight("bias", bias, FLOATS)
        check_shape("bias", bias, (routing.experts,))


def copy_router(router: Tensor, routing: Routing, device: torch.device) -> Tensor:
    """transformers widens DeepSeek-V3's bf16 router to fp32, where tensor cores cannot use it."""
    router = router.to(device, copy=True).contiguous()
    if routing.scoring == "sigmoid" and router.dtype == torch.float32:
        narrow = router.bfloat16()
        if torch.equal(narrow.float(), router):
            return narrow
    return router


def route(
    x: Tensor, routing: Routing, router: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    sigmoid = routing.scoring == "sigmoid"
    if torch.is_autocast_enabled(x.device.type):
        with torch.autocast(x.device.type, enabled=False):
            return route(x, routing, router, bias)
    ids, weights = ops.route(
        _logits(x, router, in_fp32=sigmoid),
        bias,
        routing.top_k,
        sigmoid,
        routing.groups,
        routing.top_groups,
        routing.renormalize,
        routing.scale,
    )
    return ids, weights


def _logits(x: Tensor, router: Tensor, in_fp32: bool) -> Tensor:
    """Rounded as the models round them, since the rounding decides near ties."""
    if x.dtype == router.dtype != torch.float32 and len(x):
        if not in_fp32:
            logits = x @ router.t()
            return logits if logits.dtype == torch.bfloat16 else logits.float()
        if x.is_cuda:
            return torch.mm(x, router.t(), out_dtype=torch.float32)
    return x.float() @ router.float().t()
