"""The measurements of moe.py, as each rank runs them."""

import json
import math
import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from moe_peers import AllToAll, Call, MegaMoE, Transformers
from torch import Tensor

from flagline.launch.bench import timing
from flagline.launch.bench.contenders import try_to_open
from flagline.launch.bench.job import Job, join
from flagline.launch.bench.single_gpu import Timer
from flagline.launch.demo.model import MODELS, TOLERANCE, Model, SeededLayer, token_errors
from flagline.launch.demo.stages import time_stages
from flagline.moe import FusedMoE, Routing
from flagline.moe.experts import Rows, fc1, fc2

LAYERS = {
    256: Model("a trial layer", 256, 128, Routing(16, 4)),
    2048: MODELS["qwen3"],
    7168: Model("an eighth of DeepSeek-V3's experts", 7168, 2048, Routing(32, 8)),
}
OURS, ROUTED, GEMMS = "flagline", "with its router", "its GEMMs alone"
_CALLS = 4  # in a span that several ranks time


def target(peer: str, hidden: int, tokens: int) -> float | None:
    """The least that the peer's time over ours may be."""
    if peer == "MegaMoE":
        return 1.3 if (hidden, tokens) == (2048, 4096) else 1.0
    if peer == "all_to_all":
        return 1.5 if tokens <= 128 else 1.0
    return None


def worst_error(job: Job, got: Tensor, expected: Tensor) -> float:
    return job.largest([float(token_errors(got, expected).max())])[0]


class Checked:
    """A call whose first and last results count. Kernels overlap in a replay as they may not when
    the host launches them one by one, so a right eager result says too little.
    """

    def __init__(self, job: Job, call: Call, expected: Tensor) -> None:
        self._job, self._call, self._expected = job, call, expected
        job.align()
        self._last = call()
        self._first_error = worst_error(job, self._last, expected)

    def __call__(self) -> None:
        self._last = self._call()

    def worst_error(self) -> float:
        return max(self._first_error, worst_error(self._job, self._last, self._expected))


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
        calls = {
            OURS: Checked(job, partial(layer, x, ids, weights), expected),
            ROUTED: Checked(job, partial(layer, x), expected),
        }
        layer.dispatcher.synchronize()
        for name, peer in peers.items():
            try:
                calls[name] = Checked(job, peer.call(x, ids, weights), expected)
            except Exception as error:  # a peer compiles for each shape, and may refuse one
                if job.size > 1:
                    raise
                self._absent(name, repr(error))
        times = self._time_all(calls)
        for name, call in calls.items():
            least = target(name, layer.hidden, len(x)) if job.on_gpu else None
            ratio = times[name] / times[OURS] if name in peers else None
            self._report(name, times[name], call.worst_error(), ratio, least)
        if job.size > 1:
            self._experts_alone(layer, x, expected)

    def _experts_alone(self, layer: FusedMoE, x: Tensor, expected: Tensor) -> None:
        """What the layer would take with a free exchange, which bounds any ratio to the peer."""
        ids, weights = layer.route(x)
        own, got = layer._packed(), layer.dispatcher.dispatch(x, ids)
        rows = Rows(got.data, got.scale, got.offsets, ids.numel(), layer._sharing)
        got.output.fill_(torch.nan)
        time = self._time(lambda: fc2(own, fc1(own, rows, layer._early), got.output, layer._early))
        error = worst_error(self._job, layer.dispatcher.combine(got, weights), expected)
        self._report(GEMMS, time, error)

    def _absent(self, name: str, reason: str) -> None:
        self._job.say(f"  {name} cannot run: {reason}")
        self.passed &= not self._job.on_gpu or name == "transformers"

    def _report(
        self,
        name: str,
        time: float,
        error: float,
        ratio: float | None = None,
        least: float | None = None,
    ) -> None:
        line = f"    {name:<16}{time:10.1f} us  worst error {error:.3f}"
        faults = [] if error <= TOLERANCE else ["WRONG"]
        if ratio is not None:
            line += f"  {ratio:5.2f}x ours"
            if least and ratio < least:
                faults.append(f"under {least}x")
        self._job.say(f"{line}  {', '.join(faults) or 'ok'}")
        self.passed &= not faults

    def _time_all(self, calls: dict[str, Checked]) -> dict[str, float]:
        """One rank's graphs take turns, or the first would have the coolest GPU."""
        graphs = {name: call for name, call in calls.items() if name != "transformers"}
        if self._timer:
            times = self._timer.in_turns(list(graphs.values()))
        else:
            times = [self._time(call) for call in graphs.values()]
        eager = {name: self._time(calls[name], eagerly=True) for name in calls.keys() - graphs}
        return dict(zip(graphs, times, strict=True)) | eager

    def _time(self, call: Callable[[], object], eagerly: bool = False) -> float:
        job, rounds = self._job, self._rounds
        if eagerly or not job.on_gpu:
            once = partial(timing.time_eagerly, job, call, _CALLS, lambda: None, math.inf)
            return statistics.median(once() for _ in range(min(rounds, 3)))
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
