"""The measurements of end_to_end.py, as each rank runs them."""

import copy
import json
import math
import statistics
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

from flagline.launch.bench import timing
from flagline.launch.bench.contenders import Backend, Call, Nccl, close_all, try_to_open
from flagline.launch.bench.files import write_json
from flagline.launch.bench.job import Job, join

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))

import ddp_training as ddp
import tensor_parallel_decode as tp

# Llama 3 8B's layer. Every rank holds the whole vocabulary, so it is cut to keep the head about the
# share of a step that it is in that model on 8 ranks.
DECODERS = {
    "full": tp.Config(
        hidden=4096, heads=32, intermediate=14336, layers=8, vocabulary=4096, context=1024
    ),
    "small": tp.Config(),
}
# GPT-2's layer, and 82 million parameters.
TRAINED = {
    "full": ddp.Config(hidden=768, heads=12, layers=8, vocabulary=16384, length=256, batch=8),
    "small": ddp.Config(),
}
GPU_BOUND_BATCH = 64
CHECKED_STEPS = 3  # they also warm up: DDP rebuilds its buckets in the second
DECODE_STEPS, DDP_STEPS = 10, 2  # timed in each round
_MOST_SHARING_FOR_NCCL_DDP = 2

Row = dict[str, Any]
Groups = dict[str, dist.ProcessGroup]


class Session:
    """A batch that is being decoded on one group."""

    def __init__(self, decoder: tp.Decoder, batch: int, group: dist.ProcessGroup) -> None:
        device = decoder.head.device
        self._tokens = torch.zeros(batch, dtype=torch.long, device=device)
        self._position = torch.zeros(1, dtype=torch.long, device=device)
        state = (self._tokens, self._position, decoder.make_cache(batch))
        self._step = partial(decoder.step, *state, partial(dist.all_reduce, group=group))
        self._vocabulary = decoder.config.vocabulary

    def step(self) -> None:
        self._logits = self._step()  # after a capture, the tensor that every replay fills

    def rewind(self) -> None:
        self._position.zero_()

    def read_prompt(self, step: Call) -> torch.Tensor:
        """The logits for fixed tokens. With their own, a near tie could part the two groups."""
        shape = (CHECKED_STEPS, len(self._tokens))
        prompt = torch.randint(self._vocabulary, shape, generator=torch.Generator().manual_seed(0))
        logits = []
        self.rewind()
        for tokens in prompt.to(self._tokens.device):
            self._tokens.copy_(tokens)
            step()
            logits.append(self._logits.clone())
        return torch.stack(logits).float()


def decode(job: Job, groups: Groups, model: str, batches: list[int], rounds: int) -> Iterator[Row]:
    decoder = tp.Decoder(DECODERS[model], job.rank, job.size, job.device)
    for batch in batches:
        sessions = {name: Session(decoder, batch, group) for name, group in groups.items()}
        # Eager calls come first, and do the set-up that a capture would not allow.
        for mode in ("eager", "graph") if job.on_gpu else ("eager",):
            with ExitStack() as graphs:
                turns, outputs = {}, []
                for name, session in sessions.items():
                    job.align()
                    step = session.step
                    if mode == "graph":
                        step = graphs.enter_context(timing._captured(step, 1)).replay
                    outputs.append(session.read_prompt(step))
                    turns[name] = (step, session.rewind)
                row = _compare(job, outputs, tp.TOLERANCE[decoder.dtype])
                row |= _alternate(job, turns, DECODE_STEPS, rounds)
            yield {"batch": batch, "mode": mode, "model": asdict(decoder.config), **row}


def train(job: Job, groups: Groups, model: str, batches: list[int], rounds: int) -> Iterator[Row]:
    """The model's own batch is bound by the host, so it gets more rounds to even out its noise."""
    yield _train(job, groups, TRAINED[model], 4 * rounds)
    if job.on_gpu and job.sharing <= _MOST_SHARING_FOR_NCCL_DDP:
        yield _train(job, groups, replace(TRAINED[model], batch=GPU_BOUND_BATCH), rounds)


def _train(job: Job, groups: Groups, config: ddp.Config, rounds: int) -> Row:
    note = {}
    if job.sharing > _MOST_SHARING_FOR_NCCL_DDP and "nccl" in groups:
        groups = {name: group for name, group in groups.items() if name != "nccl"}
        note["peer_left_out"] = "NCCL's waiting blocks starve a late rank's GEMMs, and it deadlocks"
    torch.manual_seed(0)
    with job.device:
        original = ddp.LanguageModel(config)
    start = parameters_to_vector(original.parameters()).detach()
    tokens = ddp.make_batch(config, job.size, 0)[job.rank].to(job.device)
    turns, updates = {}, []
    for name, group in groups.items():
        job.align()
        replica = DistributedDataParallel(copy.deepcopy(original), process_group=group)
        step = partial(ddp.train_step, replica, ddp.make_optimizer(replica), tokens, job.on_gpu)
        for _ in range(CHECKED_STEPS):
            step()
        updates.append(parameters_to_vector(replica.parameters()).detach() - start)
        turns[name] = (step, lambda: None)
    row = _compare(job, updates, 0.05 if job.on_gpu else 1e-3)
    row |= _alternate(job, turns, DDP_STEPS, rounds)
    described = {**asdict(config), "parameters": len(start)}
    return {"batch": config.batch, "mode": "eager", "model": described, **row, **note}


def _compare(job: Job, outputs: list[torch.Tensor], tolerance: float) -> Row:
    """The worst rank's relative difference between the two groups' outputs."""
    if len(outputs) < 2:
        return {}
    ours, theirs = outputs
    difference = float((ours - theirs).norm() / theirs.norm())
    (worst,) = job.largest([math.inf if math.isnan(difference) else difference])
    return {"difference": f"{worst:.1e}", "agree": worst < tolerance}


def _alternate(job: Job, turns: dict[str, tuple[Call, Call]], steps: int, rounds: int) -> Row:
    """Time each group's step, after its rewind. They swap places, so that drift favours neither."""
    times: dict[str, list[float]] = {name: [] for name in turns}
    for round_ in range(rounds):
        for name in reversed(turns) if round_ % 2 else turns:
            step, rewind = turns[name]
            times[name].append(timing.time_eagerly(job, step, steps, rewind, math.inf))
    medians = {name: statistics.median(values) for name, values in times.items()}
    ours, *peer = medians.values()
    return {"step_us": medians, "rounds_us": times} | ({"speedup": peer[0] / ours} if peer else {})


WORKLOADS = {"decode": decode, "ddp": train}


def main(device: str, workloads: list[str], timeout: int, output: str, **options: Any) -> None:
    with join(device, timeout) as job:
        peer, reason = try_to_open(job, lambda: Nccl(job) if job.on_gpu else Backend(job, "gloo"))
        contenders = [Backend(job, "flagline"), *([peer] if peer else [])]
        record: dict[str, Any] = {"setup": job.setup, "rows": []}
        if peer:
            record["peer"] = peer.about.partition(";")[0] if job.on_gpu else peer.name
        else:
            record["peer"] = f"none: {reason}"
        groups = {contender.name: contender._group for contender in contenders}
        for workload in workloads:
            began = time.perf_counter()
            for row in WORKLOADS[workload](job, groups, **options):
                record["rows"].append({"workload": workload, **row})
                if job.rank == 0:
                    write_json(output, record)
            job.say(f"  {workload}: {time.perf_counter() - began:.1f} s")
        close_all(job, contenders)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
