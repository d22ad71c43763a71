"""The measurements of moe.py, as each rank runs them."""

import json
import math
import statistics
import sys
from functools import partial
from typing import Any

import torch
from moe_peers import AllToAll, Call, MegaMoE, Transformers
from single_gpu import Timer
from torch import Tensor

from flagline.launch.bench import timing
from flagline.launch.bench.contenders import try_to_open
from flagline.launch.bench.job import Job, join
from flagline.launch.demo.model import MODELS, TOLERANCE, Model, SeededLayer, token_errors
from flagline.launch.demo.stages import time_stages
from flagline.moe import FusedMoE, Routing

LAYERS = {
    256: Model("a trial layer", 256, 128, Routing(16, 4)),
    2048: MODELS["qwen3"],
    7168: Model("an eighth of DeepSeek-V3's experts", 7168, 2048, Routing(32, 8)),
}
OURS, ROUTED = "flagline", "with its router"
_CALLS = 4  # in a span that several ranks time


def target(peer: str, hidden: int, tokens: int) -> float | None:
    """The least that the peer's time over ours may be."""
    if peer == "MegaMoE":
        return 1.3 if (hidden, tokens) == (2048, 4096) else 1.0
    if peer == "all_to_all":
        return 1.5 if tokens <= 128 else 1.0
    return None


class Bench:
    def __init__(self, job: Job, rounds: int) -> None:
        self._job, self._rounds = job, rounds
        self._timer = Timer(rounds) if job.on_gpu and job.size == 1 else None
        self.passed = True

    def open_peers(self, seeded: SeededLayer, layer: FusedMoE) -> dict[str, Any]:
        job, peers = self._job, {}
        makers: dict[str, Any] = {"all_to_all": partial(AllToAll, job, layer)}
        if job.size == 1:
            makers = {
                "MegaMoE": partial(MegaMoE, job, layer),
                "transformers": partial(Transformers, seeded),
            }
        for name, make in makers.items():
            peer, reason = try_to_open(job, make)
            if peer is None:
                self._absent(name, reason)
            else:
                peers[name] = peer
                job.say(f"  {name}: {peer.about}")
        return peers

    def run_case(
        self, seeded: SeededLayer, layer: FusedMoE, peers: dict[str, Any], x: Tensor
    ) -> None:
        job, (ids, weights) = self._job, layer.route(x)
        expected = seeded.unfused(x, ids, weights)
        job.say(f"  {len(x)} tokens")
        ours = self._measure(OURS, partial(layer, x, ids, weights), expected, None)
        self._measure(ROUTED, partial(layer, x), expected, None)
        layer.dispatcher.synchronize()
        for name, peer in peers.items():
            try:
                self._measure(name, peer.call(x, ids, weights), expected, ours)
            except Exception as error:  # a peer compiles for each shape, and may refuse one
                if job.size > 1:
                    raise
                self._absent(name, repr(error))

    def _absent(self, name: str, reason: str) -> None:
        self._job.say(f"  {name} cannot run: {reason}")
        self.passed &= not self._job.on_gpu or name == "transformers"

    def _measure(self, name: str, call: Call, expected: Tensor, ours: float | None) -> float:
        job = self._job
        job.align()
        (error,) = job.largest([float(token_errors(call(), expected).max())])
        time = self._time(call, eagerly=name == "transformers")
        line = f"    {name:<16}{time:10.1f} us  worst error {error:.3f}"
        faults = [] if error <= TOLERANCE else ["WRONG"]
        if ours is not None:
            line += f"  {time / ours:5.2f}x ours"
            least = target(name, expected.shape[1], len(expected))
            if job.on_gpu and least and time < least * ours:
                faults.append(f"under {least}x")
        job.say(f"{line}  {', '.join(faults) or 'ok'}")
        self.passed &= not faults
        return time

    def _time(self, call: Call, eagerly: bool) -> float:
        job, rounds = self._job, self._rounds
        if eagerly or not job.on_gpu:
            once = partial(timing.time_eagerly, job, call, _CALLS, lambda: None, math.inf)
            return statistics.median(once() for _ in range(min(rounds, 3)))
        if self._timer:
            return self._timer(call)
        return timing.time_replays(job, call, _CALLS, lambda: None, rounds)[0]


def run_layer(job: Job, bench: Bench, hidden: int, tokens: list[int], stages: bool) -> None:
    seeded = SeededLayer(LAYERS[hidden], job.device)
    job.say(str(seeded.model))
    layer = seeded.fused(max_tokens=max(tokens), timeout=job.timeout)
    peers = bench.open_peers(seeded, layer)
    for count in tokens:
        x = seeded.tokens(count, seed=job.rank)
        bench.run_case(seeded, layer, peers, x)
        if stages:
            times = time_stages(job, layer, x, 5).items()
            job.say("    stages, warm: " + ", ".join(f"{name} {time:.1f}" for name, time in times))
    for owner in (*peers.values(), layer.dispatcher):
        job.align()
        owner.close()


def main(
    device: str, hidden: list[int], tokens: list[int], rounds: int, stages: bool, timeout: int
) -> int:
    with join(device, timeout) as job, torch.no_grad():
        how = f"medians of {rounds} CUDA graph replays"
        how += " from a flushed L2" if job.size == 1 else " on the slowest rank"
        job.say(f"\nRanks: {job.size}; {job.setup}; torch {torch.__version__}")
        job.say(f"Routing is given, and times are {how if job.on_gpu else 'of eager CPU calls'}")
        bench = Bench(job, rounds)
        for size in hidden:
            run_layer(job, bench, size, tokens, stages)
    return 0 if bench.passed else 1


if __name__ == "__main__":
    sys.exit(main(**json.loads(sys.argv[1])))
