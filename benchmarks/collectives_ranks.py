"""The measurements of collectives.py, as each rank runs them."""

import itertools
import json
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import collectives_mpi
import torch

from flagline.launch.bench.cases import DTYPES, Case
from flagline.launch.bench.contenders import (
    Backend,
    Contender,
    Flagline,
    Nccl,
    close_all,
    open_peers,
    try_to_open,
)
from flagline.launch.bench.files import write_json
from flagline.launch.bench.job import Job, join
from flagline.launch.bench.measure import Method, measure
from flagline.launch.bench.results import HALVES, Row
from flagline.launch.ranks import environment

KIB, MIB = 1 << 10, 1 << 20
TYPES = ("bfloat16", "float")
TIERS = ("ll128", "warpsync", "bulk")
OTHERS = ("all_gather", "reduce_scatter", "broadcast", "all_to_all")

# A part fills in its record and yields whenever that is worth saving.
Record = dict[str, Any]
Progress = Iterator[None]

# Other programs and the hypervisor take cores for milliseconds at a time, which only ever adds.
_CPU_PASSES = 5


def startup(job: Job, record: Record, largest: int) -> Progress:
    """Must be the first use of Flagline in its process, which then holds no kernel yet."""
    tensor = torch.ones(KIB // 4, device=job.device)
    job.align()
    began = time.perf_counter()
    ours = Flagline(job)
    ours.all_reduce(_sum(KIB), tensor, tensor)()
    ours.finish()
    (record["seconds"],) = job.largest([time.perf_counter() - began])
    record["wrong"] = job.total(int(torch.count_nonzero(tensor != job.size)))
    yield
    close_all(job, [ours])


def memory(job: Job, record: Record, largest: int) -> Progress:
    """What the driver and torch's allocator say, so that nothing Flagline holds can be missed."""
    source, out = torch.zeros(2, largest // 4, device=job.device)

    def call_every_size(ours: Flagline) -> None:
        for size in _powers(KIB, largest):
            view = source[: size // 4]
            ours.all_reduce(_sum(size), view, view)()
            ours.all_reduce(_sum(size), view, out[: size // 4])()
        ours.finish()

    def free_bytes() -> int:
        job.align()
        free, _ = torch.cuda.mem_get_info()
        job.align()
        return free

    def allocations() -> int:
        return int(torch.cuda.memory_stats()["allocation.all.allocated"])

    # The first communicator loads the kernels, so that the second adds only its scratch.
    first = Flagline(job)
    call_every_size(first)
    before = free_bytes()
    second = Flagline(job)
    second.all_reduce(_sum(KIB), source[: KIB // 4], out[: KIB // 4])()
    with_scratch, allocated = free_bytes(), allocations()
    call_every_size(second)
    record["torch_allocations"] = job.total(allocations() - allocated)
    record["growth_bytes"] = (with_scratch - free_bytes()) // job.sharing
    record["scratch_bytes"] = (before - with_scratch) // job.sharing
    yield
    close_all(job, [first, second])


def tiers(job: Job, record: Record, largest: int) -> Progress:
    forced: list[Contender] = []
    for tier in TIERS[:2]:
        with environment({"FLAGLINE_TIER": tier}):
            forced.append(Flagline(job, tier))
    yield from _rows(job, record, forced, _sums(_powers(64 * KIB, min(largest, 32 * MIB))))
    close_all(job, forced)


def other_tiers(job: Job, record: Record, largest: int) -> Progress:
    """Only a broadcast has two forms, so the rest need one communicator a tier."""
    forced: dict[int, list[Contender]] = {1: [], 2: []}
    for shots, tier in itertools.product(forced, TIERS):
        with environment({"FLAGLINE_TIER": tier, "FLAGLINE_SHOTS": str(shots)}):
            forced[shots].append(Flagline(job, f"{tier} {shots}"))
    sizes = _powers(64 * KIB, min(largest, 64 * MIB))
    for name in OTHERS:
        contenders = forced[1] + (forced[2] if name == "broadcast" else [])
        yield from _rows(job, record, contenders, _cases(job, name, sizes), brief=True)
    close_all(job, forced[1] + forced[2])


def host(job: Job, record: Record, largest: int) -> Progress:
    """Host time to queue a call, in batches too short to fill the launch queue."""
    batch, batches = 50, 41
    peer, reason = try_to_open(job, lambda: Nccl(job) if job.on_gpu else Backend(job, "gloo"))
    groups = [Backend(job, "flagline"), *([peer] if peer else [])]
    record["absent"] = {"nccl": reason} if reason else {}
    values = torch.randn(KIB // 4, device=job.device) * 2.0**-100
    tensor = values.clone()
    spans: dict[str, list[float]] = {group.name: [] for group in groups}
    for _ in range(batches):
        for group in groups:
            call = group.all_reduce(_sum(KIB), tensor, tensor)
            tensor.copy_(values)
            job.align()
            began = time.perf_counter()
            for _ in range(batch):
                call()
            spans[group.name].append((time.perf_counter() - began) * 1e6 / batch)
    medians = job.largest([statistics.median(times) for times in spans.values()])
    record["time_us"] = dict(zip(spans, medians, strict=True))
    yield
    close_all(job, groups)


def sweep(job: Job, record: Record, largest: int) -> Progress:
    peers, record["absent"] = open_peers(job, largest)
    contenders = [Flagline(job), *peers]
    yield from _rows(job, record, contenders, _sums(_powers(KIB, largest)))
    close_all(job, contenders)


def others(job: Job, record: Record, largest: int) -> Progress:
    peers, record["absent"] = open_peers(job, largest, all_reduce=False)
    contenders = [Flagline(job), *peers]
    for name in OTHERS:
        yield from _rows(job, record, contenders, _cases(job, name, _powers(KIB, largest)))
    close_all(job, contenders)


def cpu(job: Job, record: Record, largest: int) -> Progress:
    groups: list[Contender] = [Backend(job, "flagline"), Backend(job, "gloo")]
    sizes = _powers(KIB, min(largest, 16 * MIB))[::2]
    yield from _rows(job, record, groups, _sums(sizes, ("float",)))
    close_all(job, groups)


def mpi(job: Job, record: Record, largest: int) -> Progress:
    contenders = [collectives_mpi.FlaglineOnArrays(job), collectives_mpi.Mpi4py()]
    sizes = _powers(KIB, min(largest, 64 * MIB))
    yield from _rows(job, record, contenders, _sums(sizes, ("float",)))
    close_all(job, contenders)


PARTS: dict[str, Callable[[Job, Record, int], Progress]] = {
    "cold": startup,
    "warm": startup,
    "memory": memory,
    "tiers": tiers,
    "other-tiers": other_tiers,
    "host": host,
    "sweep": sweep,
    "others": others,
    "cpu": cpu,
    "mpi": mpi,
}


def _rows(
    job: Job, record: Record, contenders: list[Contender], cases: list[Case], brief: bool = False
) -> Progress:
    record["contenders"] = {contender.name: contender.about for contender in contenders}
    rows: list[Row] = record.setdefault("rows", [])
    for case in cases:
        if job.on_gpu:
            calls = max(2, min(20, 256 * MIB // case.bytes))
            method = Method(calls, 0, checks=1, replays=3 if brief else 5, one_form=brief)
        else:
            calls = max(4, min(40, 32 * MIB // case.bytes))
            method = Method(calls, 2, checks=1, replays=0, one_form=brief)
        passes = 1 if job.on_gpu else _CPU_PASSES
        rows.append(_best_of([measure(job, contenders, case, method) for _ in range(passes)]))
        yield


def _best_of(passes: list[Row]) -> Row:
    """Each contender's fastest pass, or one that was wrong."""
    row = passes[0]
    for name, result in row["results"].items():
        for half in HALVES:
            tries = (each["results"][name][half] for each in passes)
            result[half] = min(tries, key=lambda t: (not t["wrong"], t["time_us"]))
    return row


def _cases(job: Job, collective: str, sizes: list[int]) -> list[Case]:
    return [Case.of_size(collective, size, job.size, "bfloat16") for size in sizes]


def _sums(sizes: list[int], types: tuple[str, ...] = TYPES) -> list[Case]:
    return [_sum(size, name) for name in types for size in sizes]


def _sum(size: int, name: str = "float") -> Case:
    return Case("all_reduce", size // DTYPES[name].itemsize, name, "sum")


def _powers(first: int, last: int) -> list[int]:
    return [first << shift for shift in range((last // first).bit_length())]


def main(device: str, parts: list[str], largest: int, timeout: int, output: str) -> None:
    """A failure ends the launch, as the ranks may be out of step; the driver starts the rest."""
    records: dict[str, Record] = {}
    with join(device, timeout) as job:
        for part in parts:
            began = time.perf_counter()
            record = records[part] = {"ranks": job.size, "setup": job.setup, "finished": False}
            for _ in PARTS[part](job, record, largest):
                if job.rank == 0:
                    write_json(output, records, indent=None)  # indenting is ten times slower
            record.update(finished=True, wall_seconds=time.perf_counter() - began)
            if job.rank == 0:
                write_json(output, records, indent=None)
            job.say(f"  {part}: {record['wall_seconds']:.1f} s")
            job.align()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
