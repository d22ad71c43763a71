"""The fused mixture-of-experts layer, with its routing, dispatch and combine."""

from flagline.kernels.routing.rule import Routing
from flagline.moe.dispatcher import Dispatched, Dispatcher, local_experts
from flagline.moe.layer import FusedMoE
from flagline.moe.weights import Experts

__all__ = ["Dispatched", "Dispatcher", "Experts", "FusedMoE", "Routing", "local_experts"]
