"""Decode with a Llama-style model whose layers are split over the ranks, and check the logits.

torchrun --nproc-per-node 2 examples/tensor_parallel_decode.py   # or mpirun, srun or a plain python
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import flagline

BATCH, STEPS = 4, 16
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 0.05}  # of the logits' norm

AllReduce = Callable[[Tensor], object]  # sums in place


@dataclass(frozen=True)
class Config:
    hidden: int = 256
    heads: int = 16
    kv_heads: int = 8
    intermediate: int = 896
    layers: int = 2
    vocabulary: int = 512
    context: int = 32


class Decoder:
    """One rank's part of a model with random weights, which are the same for any `size`.

    Shapes never change and nothing waits for the GPU, so a step can be captured in a CUDA graph.
    """

    def __init__(self, config: Config, rank: int, size: int, device: torch.device):
        if size > config.kv_heads:
            raise ValueError(f"{size} ranks cannot share {config.kv_heads} key and value heads")
        self.config = config
        self.dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        hidden, width = config.hidden, config.hidden // config.heads
        queries = config.heads // config.kv_heads  # that attend to each key and value head
        generator = torch.Generator(device).manual_seed(0)

        def whole(*shape: int, inputs: int) -> Tensor:
            values = torch.randn(shape, generator=generator, device=device, dtype=self.dtype)
            return values * inputs**-0.5

        def part(*shape: int, inputs: int, dim: int) -> Tensor:
            return whole(*shape, inputs=inputs).tensor_split(size, dim)[rank].clone()

        self.embedding = whole(config.vocabulary, hidden, inputs=1)
        self.head = whole(config.vocabulary, hidden, inputs=hidden)
        # Column-parallel weights are split by outputs, and row-parallel ones by inputs.
        self.layers = [
            (
                part(config.kv_heads, (queries + 2) * width, hidden, inputs=hidden, dim=0),
                part(hidden, config.kv_heads, queries * width, inputs=hidden, dim=1).flatten(1),
                part(2, config.intermediate, hidden, inputs=hidden, dim=1).flatten(0, 1),
                part(hidden, config.intermediate, inputs=config.intermediate, dim=1),
            )
            for _ in range(config.layers)
        ]
        self.slots = torch.arange(config.context, device=device)
        angles = self.slots[:, None] * 1e4 ** -(torch.arange(0, width, 2, device=device) / width)
        self.cos = torch.cat([angles.cos(), angles.cos()], 1).to(self.dtype)
        self.sin = torch.cat([-angles.sin(), angles.sin()], 1).to(self.dtype)

    def make_cache(self, batch: int) -> Tensor:
        """Keys and values of this rank's heads: [layer, 2, batch x head, position, width]."""
        heads, width = len(self.layers[0][0]), self.cos.shape[1]
        return self.head.new_zeros(len(self.layers), 2, batch * heads, len(self.slots), width)

    def logits(
        self, tokens: Tensor, position: Tensor, cache: Tensor, all_reduce: AllReduce
    ) -> Tensor:
        x = self.embedding[tokens]
        cos, sin = self.cos[position], self.sin[position]
        mask = torch.where(self.slots <= position, 0.0, -torch.inf).to(self.dtype)
        for (qkv, out, gate_up, down), (keys, values) in zip(self.layers, cache, strict=True):
            heads, _, width = keys.shape
            projected = F.linear(_norm(x), qkv.flatten(0, 1)).view(heads, -1, width)
            qk, v = projected[:, :-1], projected[:, -1:]
            qk = torch.addcmul(qk * cos, qk.roll(width // 2, -1), sin)  # rotary positions
            keys.index_copy_(1, position, qk[:, -1:])
            values.index_copy_(1, position, v)
            scores = torch.baddbmm(mask, qk[:, :-1], keys.mT, alpha=width**-0.5)
            partial = F.linear((scores.softmax(-1) @ values).view(len(x), -1), out)
            all_reduce(partial)
            x = x + partial

            gate, up = F.linear(_norm(x), gate_up).chunk(2, -1)
            partial = F.linear(F.silu(gate) * up, down)
            all_reduce(partial)
            x = x + partial
        return F.linear(_norm(x), self.head)

    def step(
        self, tokens: Tensor, position: Tensor, cache: Tensor, all_reduce: AllReduce
    ) -> Tensor:
        """Replace `tokens` with the likeliest next ones and move on. Returns the logits."""
        logits = self.logits(tokens, position, cache, all_reduce)
        torch.argmax(logits, -1, out=tokens)
        position += 1
        return logits


def _norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-5)


def main() -> None:
    flagline.init()
    rank, size = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    decoder, alone = Decoder(Config(), rank, size, device), Decoder(Config(), 0, 1, device)
    cache, cache_alone = decoder.make_cache(BATCH), alone.make_cache(BATCH)
    tokens = torch.arange(BATCH, device=device)
    position = torch.zeros(1, dtype=torch.long, device=device)

    text, errors = [], []
    for _ in range(STEPS):
        # Both read the same tokens, or one near tie would send them down different paths.
        expected = alone.logits(tokens, position, cache_alone, lambda _: None).float()
        logits = decoder.step(tokens, position, cache, dist.all_reduce)
        errors.append((logits - expected).norm() / expected.norm())
        text.append(tokens[0].item())

    error = torch.stack(errors).max().item()
    dist.destroy_process_group()
    if not error < TOLERANCE[decoder.dtype]:
        sys.exit(f"rank {rank}: the logits differ from one process's by {error:.1e}")
    if rank == 0:
        print("tokens:", *text)
        print(f"{size} ranks on {device} match one process: relative error {error:.1e}")


if __name__ == "__main__":
    main()
