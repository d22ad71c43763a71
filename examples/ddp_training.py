"""Train a small language model with DistributedDataParallel, and check it against one process.

torchrun --nproc-per-node 2 examples/ddp_training.py     # or mpirun, srun or a plain python
"""

import copy
import sys
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

import flagline

STEPS = 10


@dataclass(frozen=True)
class Config:
    hidden: int = 64
    heads: int = 4
    layers: int = 2
    vocabulary: int = 128
    length: int = 16  # tokens a sequence
    batch: int = 4  # sequences a rank


class LanguageModel(nn.Module):
    def __init__(self, config: Config):
        super().__init__()
        self.embedding = nn.Embedding(config.vocabulary, config.hidden)
        self.positions = nn.Parameter(0.02 * torch.randn(config.length, config.hidden))
        shape = (config.hidden, config.heads, 4 * config.hidden)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(*shape, 0.0, "gelu", batch_first=True, norm_first=True)
            for _ in range(config.layers)
        )
        self.norm = nn.LayerNorm(config.hidden)
        self.head = nn.Linear(config.hidden, config.vocabulary)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.embedding(tokens) + self.positions
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1], x.device)
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(self.norm(x))


def make_batch(config: Config, ranks: int, step: int) -> torch.Tensor:
    """All ranks' sequences for a step. Each counts up from a random token, which is learnable."""
    generator = torch.Generator().manual_seed(step)
    first = torch.randint(config.vocabulary, (ranks, config.batch, 1), generator=generator)
    return (first + torch.arange(config.length + 1)) % config.vocabulary


def make_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def train_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor, bf16: bool = False
) -> torch.Tensor:
    optimizer.zero_grad()
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=bf16):
        loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()  # DDP averages the gradients while this runs
    optimizer.step()
    return loss.detach()


def main() -> None:
    flagline.init()
    rank, size = dist.get_rank(), dist.get_world_size()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = Config()

    torch.manual_seed(rank)  # DDP gives every rank the weights of rank 0
    model = DistributedDataParallel(LanguageModel(config).to(device))
    alone = copy.deepcopy(model.module)
    start = parameters_to_vector(alone.parameters()).detach()
    optimizer, optimizer_alone = make_optimizer(model), make_optimizer(alone)

    for step in range(STEPS):
        batch = make_batch(config, size, step).to(device)
        loss = train_step(model, optimizer, batch[rank])
        train_step(alone, optimizer_alone, batch.flatten(0, 1))
        dist.all_reduce(loss, dist.ReduceOp.AVG)
        if rank == 0:
            print(f"step {step}: loss {loss:.4f}")

    update, expected = (parameters_to_vector(m.parameters()) - start for m in (model, alone))
    error = ((update - expected).norm() / expected.norm()).item()
    dist.destroy_process_group()
    if not error < 1e-3:
        sys.exit(f"rank {rank}: the weights' update differs from one process's by {error:.1e}")
    if rank == 0:
        print(f"{size} ranks on {device} match one process: relative error {error:.1e}")


if __name__ == "__main__":
    main()
