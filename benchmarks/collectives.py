"""Measure the collectives beside their peers: speed, tiers, host time, start-up and memory.

It reports and judges nothing. The status is 1 if a part failed or any value was wrong.
"""

import argparse
import importlib.util
import json
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from collectives_summary import KIB, MIB, OTHERS, Record, rows_of, summarize

from flagline.launch.cli.arguments import add_benchmark_flags, byte_size, exit_status, name_list
from flagline.launch.errors import UsageError
from flagline.launch.measure import files, placement, registered, timing
from flagline.launch.measure.cases import Case
from flagline.launch.measure.contenders import open_contenders
from flagline.launch.measure.implementations import (
    Backend,
    Flagline,
    FlaglineOnArrays,
    Implementation,
    Mpi4py,
    close_all,
    default_backend,
    try_to_open,
)
from flagline.launch.measure.job import Job
from flagline.launch.measure.results import FLAGLINE, Form, any_wrong
from flagline.launch.measure.runner import Method, best_of, calls_in_graph, measure
from flagline.launch.ranks import environment, find_mpirun

TYPES = ("bfloat16", "float")
TIERS = ("ll128", "warpsync", "bulk")
NEED_A_GPU = {"memory", "tiers", "other-tiers"}
ONLY_IF_NAMED = ("other-tiers", "windows", "hosts")
ON_THE_CPU = ("cpu", "hosts")
# Other programs and the hypervisor take cores for milliseconds at a time, which only ever adds.
CPU_PASSES = 5


@dataclass
class Part:
    """One part of a launch, as each rank runs it."""

    job: Job
    largest: int
    record: Record
    save: Callable[[], None]

    def cases(
        self, collective: str, types: tuple[str, ...], first: int = KIB, last: int = 0
    ) -> list[Case]:
        """At each power of two."""
        last = min(last or self.largest, self.largest)
        sizes = [first << shift for shift in range((last // first).bit_length())]
        return [Case.of_size(collective, n, self.job.size, name) for name in types for n in sizes]

    def measure(
        self, libraries: list[Implementation], cases: list[Case], form: Form | None = None
    ) -> None:
        """With a `form` it is brief: that form alone where there is a choice, and few replays."""
        self.record["contenders"] = {library.name: library.about for library in libraries}
        for case in cases:
            if self.job.on_gpu:
                calls, passes = calls_in_graph(case.bytes), 1
                method = Method(calls, 0, checks=1, replays=3 if form else 5, one_form=form)
            else:
                calls, passes = max(4, min(40, 32 * MIB // case.bytes)), CPU_PASSES
                method = Method(calls, 2, checks=1, replays=0, one_form=form)
            rows = [measure(self.job, libraries, case, method) for _ in range(passes)]
            self.record.setdefault("rows", []).append(best_of(rows))
            self.save()

    def compare(self, libraries: list[Implementation], cases: list[Case]) -> None:
        self.measure(libraries, cases)
        close_all(self.job, libraries)

    def contenders(self, collectives: Collection[str]) -> list[Implementation]:
        eager = not self.job.on_gpu
        others, self.record["absent"] = open_contenders(self.job, self.largest, collectives, eager)
        return [Flagline(self.job, eager=eager), *others]


def startup(part: Part) -> None:
    """Must be the first use of Flagline in its process, which then holds no kernel yet."""
    job, (case,) = part.job, part.cases("all_reduce", ("float",), last=KIB)
    tensor = torch.ones(case.count, device=job.device)
    job.barrier()
    began = time.perf_counter()
    ours = Flagline(job)
    ours.bind(case, tensor, tensor)()
    ours.finish()
    (part.record["seconds"],) = job.maximum([time.perf_counter() - began])
    part.record["wrong"] = job.total(int(torch.count_nonzero(tensor != job.size)))
    close_all(job, [ours])


def memory(part: Part) -> None:
    """What the driver and torch's allocator say, so that nothing Flagline holds can be missed."""
    job, record, cases = part.job, part.record, part.cases("all_reduce", ("float",))
    source, out = torch.zeros(2, cases[-1].count, device=job.device)

    def call(ours: Flagline, cases: list[Case]) -> int:
        """Returns the GPU's free bytes afterwards."""
        for case in cases:
            view = source[: case.count]
            ours.bind(case, view, view)()
            ours.bind(case, view, out[: case.count])()
        ours.finish()
        job.barrier()
        free, _ = torch.cuda.mem_get_info()
        job.barrier()
        return free

    def allocations() -> int:
        return int(torch.cuda.memory_stats()["allocation.all.allocated"])

    # The first communicator loads the kernels, so that the second adds only its scratch.
    before = call(first := Flagline(job), cases)
    with_scratch, allocated = call(second := Flagline(job), cases[:1]), allocations()
    record["growth_bytes"] = (with_scratch - call(second, cases)) // job.sharing
    record["scratch_bytes"] = (before - with_scratch) // job.sharing
    record["torch_allocations"] = job.total(allocations() - allocated)
    close_all(job, [first, second])


def forced(job: Job, name: str, **knobs: object) -> Implementation:
    with environment({f"FLAGLINE_{knob}": str(value) for knob, value in knobs.items()}):
        return Flagline(job, name)


def tiers(part: Part) -> None:
    libraries = [forced(part.job, tier, TIER=tier) for tier in TIERS[:2]]
    part.compare(libraries, part.cases("all_reduce", TYPES, 64 * KIB, 32 * MIB))


def other_tiers(part: Part) -> None:
    """Only a broadcast has two forms, so the rest need one communicator a tier."""
    libraries = [forced(part.job, f"{t} {n}", TIER=t, SHOTS=n) for n in (1, 2) for t in TIERS]
    for name in OTHERS:
        chosen = libraries if name == "broadcast" else libraries[: len(TIERS)]
        part.measure(chosen, part.cases(name, ("bfloat16",), 64 * KIB, 64 * MIB), "out_of_place")
    close_all(part.job, libraries)


def host(part: Part) -> None:
    """Host time to queue a call, in batches too short to fill the launch queue."""
    job, (case,) = part.job, part.cases("all_reduce", ("float",), last=KIB)
    peer, reason = try_to_open(job, default_backend)
    groups = [Backend(job, FLAGLINE), *([peer] if peer else [])]
    part.record["absent"] = {"nccl": reason} if reason else {}
    values = torch.randn(case.count, device=job.device) * 2.0**-100
    tensor = values.clone()

    def batch(group: Backend, calls: int = 50) -> float:
        tensor.copy_(values)
        job.barrier()
        return timing.time_on_host(group.bind(case, tensor, tensor), calls) / calls

    times = timing.medians(timing.take_turns({g.name: partial(batch, g) for g in groups}, 41))
    part.record["time_us"] = dict(zip(times, job.maximum(list(times.values())), strict=True))
    close_all(job, groups)


def sweep(part: Part) -> None:
    part.compare(part.contenders(["all_reduce"]), part.cases("all_reduce", TYPES))


def others(part: Part) -> None:
    cases = [case for name in OTHERS for case in part.cases(name, ("bfloat16",))]
    part.compare(part.contenders(OTHERS), cases)


def windows(part: Part) -> None:
    """Each collective in the form that programs give it through torch.distributed."""
    libraries = part.contenders(registered.COLLECTIVES)
    for name in registered.COLLECTIVES:
        form: Form = "in_place" if name == "all_reduce" else "out_of_place"
        part.measure(libraries, part.cases(name, ("bfloat16",)), form)
    close_all(part.job, libraries)


def cpu(part: Part) -> None:
    cases = part.cases("all_reduce", ("float",), last=16 * MIB)[::2]
    part.compare([Backend(part.job, FLAGLINE), Backend(part.job, "gloo")], cases)


def hosts(part: Part) -> None:
    """Each rank counts as a host, so Flagline's calls cross the same loopback as gloo's."""
    with environment({"FLAGLINE_HOST_ID": str(part.job.rank)}):
        cpu(part)


def mpi(part: Part) -> None:
    cases = part.cases("all_reduce", ("float",), last=64 * MIB)
    part.compare([FlaglineOnArrays(part.job), Mpi4py()], cases)


# The parts that wait for peers come last in a launch, as a peer may wait without a deadline.
PARTS = {
    function.__name__.replace("_", "-"): function
    for function in (
        *(startup, memory, tiers, other_tiers, host, sweep, others, windows),
        *(cpu, hosts, mpi),
    )
}


def run_rank(job: Job, parts: list[str], largest: int) -> None:
    """A failure ends the launch, as the ranks may be out of step; Report starts the rest."""
    records: list[Record] = []
    save = partial(job.save, records)
    for name in parts:
        began = time.perf_counter()
        record: Record = {"part": name, "ranks": job.size, "setup": job.setup, "finished": False}
        records.append(record)
        PARTS["startup" if name in ("cold", "warm") else name](Part(job, largest, record, save))
        record.update(finished=True, wall_seconds=time.perf_counter() - began)
        save()
        job.say(f"  {name}: {record['wall_seconds']:.1f} s")
        job.barrier()


class Report:
    """Launches ranks, and keeps the JSON file up to date with what they measured."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.records: list[Record] = []
        self._args, self._folder = args, folder
        self._preload = placement.preload(args.nccl_library)

    def add(self, record: Record) -> None:
        self.records.append(record)
        files.write_json(self._args.json, {"torch": torch.__version__, "records": self.records})

    def skip(self, part: str, reason: str) -> None:
        self.add({"part": part, "ranks": 0, "finished": True, "skipped": reason})

    def launch(self, device: str, count: int, parts: list[str]) -> None:
        """One launch, and after a part that fails another for the parts that are left."""
        args, variables, output = self._args, dict(self._preload), self._folder / "launch.json"
        if "startup" in args.parts:
            # The driver keeps NVRTC's output too, and a cold start must not find it there.
            for name in ("FLAGLINE_CACHE_DIR", "CUDA_CACHE_PATH"):
                variables[name] = str(self._folder / f"{name}-{count}")
                Path(variables[name]).mkdir(mode=0o700, exist_ok=True)
        ranks = placement.Ranks(count, device, args.timeout, variables, mpirun=parts == ["mpi"])
        largest = args.maxbytes or (256 if device == "cuda" else 64 if ranks.mpirun else 16) * MIB
        while parts:
            print(f"{count} {device} ranks: {', '.join(parts)}", flush=True)
            output.write_text("[]")
            try:
                status = ranks.start(run_rank, parts, largest, output=output).status
            finally:
                for record in (saved := json.loads(output.read_text())):
                    self.add(record)
            parts = parts[len(saved) :]
            if status and all(record["finished"] for record in saved):
                failed = parts.pop(0) if parts else "shutdown"
                self.add({"part": failed, "ranks": count, "finished": False})


def measure_all(args: argparse.Namespace, report: Report) -> None:
    device = placement.choose_device(args.device)
    parts = [part for part in PARTS if part in args.parts and part not in (*ON_THE_CPU, "mpi")]
    for part in sorted(NEED_A_GPU.intersection(parts)) if device == "cpu" else ():
        report.skip(part, "it needs a GPU")
        parts.remove(part)
    for count in args.ranks:
        report.launch(device, count, ["cold" if part == "startup" else part for part in parts])
    if "startup" in parts:
        # A warm start needs new processes, and the fewest ranks start soonest.
        report.launch(device, min(args.ranks), ["warm"])
    report.launch("cpu", 2, [part for part in ON_THE_CPU if part in args.parts])
    if "mpi" in args.parts:
        if importlib.util.find_spec("mpi4py") is None:
            report.skip("mpi", "mpi4py is not installed")
        elif find_mpirun() is None:
            report.skip("mpi", "there is no mpirun beside python or on PATH")
        else:
            report.launch("cpu", 2, ["mpi"])


def show(path: str) -> int:
    """Print the summary of a saved run, and return the status that the run had."""
    try:
        records = json.loads(Path(path).read_bytes())["records"]
        summary, status = "\n".join(summarize(records)), status_of(records)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a file that this script wrote: {error!r}") from None
    print(summary)
    return status


def status_of(records: list[Record]) -> int:
    wrong = any(record.get("wrong") or any_wrong(record.get("rows", [])) for record in records)
    return int(wrong or not all(record["finished"] for record in records))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--parts",
        type=name_list(PARTS),
        default=[part for part in PARTS if part not in ONLY_IF_NAMED],
        help=f"any of {','.join(PARTS)}, or all (default: all but {','.join(ONLY_IF_NAMED)})",
    )
    add_benchmark_flags(parser, timeout=30)
    add("-e", "--maxbytes", type=byte_size, help="the last size (default: 256M; less on CPU)")
    add("--json", default="collectives.json", help="every figure (default: %(default)s)")
    add("--plot", metavar="FILE", help="draw the all-reduces into a .png, .svg or .pdf")
    add("--force", action="store_true", help="replace output files that exist")
    add("--show", metavar="FILE", help="print the summary of a saved run, and measure nothing")
    args = parser.parse_args()
    if args.maxbytes is not None and (args.maxbytes < 1024 or args.maxbytes.bit_count() != 1):
        parser.error(f"-e must be a power of two of at least 1K, got {args.maxbytes}")
    args.plotted = next((part for part in ("sweep", "windows") if part in args.parts), None)
    if args.plot and (args.plotted is None or args.show is not None):
        parser.error("--plot needs sweep or windows among --parts, and cannot go with --show")
    return args


def main() -> int:
    began = time.perf_counter()
    args = parse_arguments()
    if args.show is not None:
        return show(args.show)
    files.check_outputs(args.json, args.plot, args.force)
    with tempfile.TemporaryDirectory(prefix="flagline-benchmark-") as folder:
        report = Report(args, Path(folder))
        records = report.records
        try:
            measure_all(args, report)
        finally:
            print("\n".join(summarize(records)), flush=True)
    rows = [row for row in rows_of(records, args.plotted) if row["collective"] == "all_reduce"]
    if args.plot and rows:
        setups = (r["setup"] for r in records if r["part"] == args.plotted and "setup" in r)
        files.write_plot(args.plot, rows, "\n".join(dict.fromkeys(setups)))
    print(f"Wrote {args.json} after {time.perf_counter() - began:.0f} s")
    return status_of(records)


if __name__ == "__main__":
    sys.exit(exit_status(main))
