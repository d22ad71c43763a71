"""What FusedMoE is timed beside. Each peer turns tokens and their routing into a call to repeat."""

import os
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from flagline.launch.bench.contenders import Backend, Nccl, Unavailable
from flagline.launch.bench.job import Job
from flagline.launch.demo.model import SeededLayer
from flagline.moe import Dispatcher, FusedMoE
from flagline.moe.experts import Rows, fc1, fc2

Call = Callable[[], Tensor]


class MegaMoE:
    """DeepGEMM's fused layer on one rank, with the same FP8 weights."""

    def __init__(self, job: Job, layer: FusedMoE) -> None:
        if not job.on_gpu:
            raise Unavailable("it needs a GPU")
        os.environ.setdefault("CUDA_HOME", "/usr/local/cuda")
        import deep_gemm

        self._library, self.about = deep_gemm, f"DeepGEMM {deep_gemm.__version__}"
        self._group = dist.new_group(backend="nccl")
        routing, sizes = layer.routing, (layer.hidden, layer.intermediate)
        self._sizes = lambda tokens: (routing.experts, tokens, routing.top_k, *sizes)
        self._weights = deep_gemm.transform_weights_for_mega_moe_sm90(
            (layer.gate_up, layer.gate_up_scale), (layer.down, layer.down_scale)
        )

    def call(self, x: Tensor, ids: Tensor, weights: Tensor) -> Call:
        library, out = self._library, torch.empty_like(x)
        # Its first kernel pads the whole buffer, so the smallest that fits is its best.
        buffer = library.get_symm_buffer_for_sm90_mega_moe(self._group, *self._sizes(len(x)))
        parts = (buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights)

        def run() -> Tensor:
            library.mega_moe_pre_dispatch_sm90(x, ids, weights, *parts, len(x))
            library.fp8_mega_moe(out, *self._weights, buffer)
            return out

        return run

    def close(self) -> None:
        dist.destroy_process_group(self._group)


class Transformers:
    """The experts of Qwen3-MoE's block in bf16, in the implementation that a model defaults to."""

    def __init__(self, seeded: SeededLayer) -> None:
        import transformers
        from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

        self.about = f"{transformers.__version__}, bf16, grouped_mm, timed eagerly"
        model = seeded.model
        config = qwen.Qwen3MoeConfig(
            hidden_size=model.hidden,
            moe_intermediate_size=model.intermediate,
            num_experts=model.routing.experts,
            num_experts_per_tok=model.routing.top_k,
            norm_topk_prob=True,
            experts_implementation="grouped_mm",
        )
        with torch.device("meta"):
            block = qwen.Qwen3MoeSparseMoeBlock(config).bfloat16()
        self._experts = block.experts.to_empty(device=seeded.device).requires_grad_(False)
        for expert in range(model.routing.experts):
            gate, up, down = seeded.experts.matrices(expert)
            self._experts.gate_up_proj[expert] = torch.cat([gate, up])
            self._experts.down_proj[expert] = down

    def call(self, x: Tensor, ids: Tensor, weights: Tensor) -> Call:
        ids, weights = ids.long(), weights.bfloat16()  # as its router gives them
        return lambda: self._experts(x, ids, weights)

    def close(self) -> None:
        del self._experts


class AllToAll:
    """Two all_to_all calls around the layer's own GEMMs: NCCL's, or gloo's on the CPU.

    A graph fixes the splits, and no token may be dropped, so each peer's share has room for every
    token. A token then goes to a rank once however many experts it has there, with the routing in
    the same message, and one row of partial sums comes back. Flagline's one-rank dispatcher sorts,
    quantizes and weighs the rows, so that only the exchange differs from the layer's.
    """

    def __init__(self, job: Job, layer: FusedMoE) -> None:
        self._backend = Nccl(job) if job.on_gpu else Backend(job, "gloo")
        self.about = self._backend.about.partition(";")[0] if job.on_gpu else "gloo"
        self._layer, self._size = layer, job.size
        self._local = Dispatcher(
            [dist.new_group([rank]) for rank in range(job.size)][job.rank],
            hidden=layer.hidden,
            experts=len(layer.down),
            top_k=layer.routing.top_k,
            max_tokens=job.size * self._rows(layer.dispatcher.max_tokens),
            device=job.device,
        )

    def _rows(self, tokens: int) -> int:
        """Of one message: the tokens, and then their 32-bit ids and weights."""
        return tokens + -(-4 * tokens * self._layer.routing.top_k // self._layer.hidden)

    def call(self, x: Tensor, ids: Tensor, weights: Tensor) -> Call:
        layer, local, size, group = self._layer, self._local, self._size, self._backend._group
        (tokens, top_k), rows, own = ids.shape, self._rows(len(x)), layer._packed()
        sent, received, returned = (x.new_zeros((size, rows, layer.hidden)) for _ in range(3))

        def routing_in(message: Tensor) -> Tensor:
            words = message[:, tokens:].view(torch.int32).flatten(1)[:, : 2 * ids.numel()]
            return words.unflatten(1, (2, tokens, top_k))

        routing = torch.stack([ids, weights.view(torch.int32)])
        # The rows that carry the routing stay tokens with no expert, so no token is copied out.
        # Another rank's experts end up out of range, which also names none.
        unpacked = ids.new_full((2, size, rows, top_k), -1)
        shift = ids.new_tensor([layer.dispatcher.local_experts.start, 0]).view(2, 1, 1, 1)

        def run() -> Tensor:
            sent[:, :tokens] = x
            routing_in(sent).copy_(routing)
            dist.all_to_all_single(received, sent, group=group)
            torch.sub(routing_in(received).transpose(0, 1), shift, out=unpacked[:, :, :tokens])
            local_ids, local_weights = unpacked.flatten(1, 2)
            got = local.dispatch(received.flatten(0, 1), local_ids)
            inner = fc1(
                own,
                Rows(got.data, got.scale, got.offsets, ids.numel(), layer._sharing),
                early=True,
            )
            fc2(own, inner, got.output, layer._early)
            sums = local.combine(got, local_weights.view(torch.float32))
            dist.all_to_all_single(returned, sums.view(returned.shape), group=group)
            return returned[:, :tokens].sum(0)

        return run

    def close(self) -> None:
        self._local.close()
        self._backend.close()
