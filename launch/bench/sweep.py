"""What each rank of `flagline bench` runs."""

import itertools
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import torch

from flagline.launch.bench import files, table
from flagline.launch.bench.cases import DTYPES, Case
from flagline.launch.bench.contenders import Contender, Flagline, close_all, open_peers
from flagline.launch.bench.job import Job, join
from flagline.launch.bench.measure import Method, measure
from flagline.launch.bench.results import Row, count_wrong, names, speedup


@dataclass(frozen=True)
class Sweep:
    """The command's options with every default filled in; plain values, so it travels as JSON."""

    collective: str
    device: str
    minbytes: int
    maxbytes: int
    stepbytes: int
    stepfactor: int
    types: list[str]
    ops: list[str]
    iters: int
    warmups: int
    checks: int
    replays: int
    timeout: int
    compare: bool
    json: str | None
    plot: str | None

    def sizes(self) -> Iterator[int]:
        size = self.minbytes
        while size <= self.maxbytes:
            yield size
            size = size * self.stepfactor if self.stepfactor > 1 else size + self.stepbytes

    def cases(self) -> Iterator[Case]:
        for name, op in itertools.product(self.types, self.ops):
            for size in self.sizes():
                yield Case(self.collective, size // DTYPES[name].itemsize, name, op)


def run(sweep: Sweep) -> int:
    """Measure and report as one rank. The status is 1 if any contender gave a wrong value."""
    method = Method(sweep.iters, sweep.warmups, sweep.checks, sweep.replays)
    with join(sweep.device, sweep.timeout) as job:
        contenders: list[Contender] = [Flagline(job)]
        peers, absent = open_peers(job, sweep.maxbytes) if sweep.compare else ([], {})
        contenders += peers
        job.say(table.commented(_preamble(job, sweep, contenders, absent)))
        job.say(table.header())
        rows: list[Row] = []
        for case in sweep.cases():
            rows.append(measure(job, contenders, case, method))
            job.say(table.data_line(rows[-1]))
        job.say(table.footer(rows))
        closing = table.remarks(rows)
        if sweep.compare:
            summary = f"Speed-up: {table.spread(map(speedup, rows))} ({job.setup})"
            closing = [*table.comparison(rows), summary, *closing]
        if closing:
            job.say(table.commented(closing))
        if job.rank == 0 and sweep.json:
            about = {contender.name: contender.about for contender in contenders}
            document = {"setup": job.setup, "torch": torch.__version__, "options": asdict(sweep)}
            files.write_json(
                sweep.json, {**document, "contenders": about, "absent": absent, "rows": rows}
            )
        close_all(job, contenders)
    # Only rank 0 fails, for a launcher would stop it in mid-plot if another rank did.
    if job.rank != 0:
        return 0
    if sweep.plot:
        files.write_plot(sweep.plot, rows, job.setup)
    return int(any(count_wrong(rows, name) for name in names(rows)))


def _preamble(
    job: Job, sweep: Sweep, contenders: list[Contender], absent: dict[str, str]
) -> list[str]:
    step = f"{sweep.stepfactor}(factor)" if sweep.stepfactor > 1 else f"{sweep.stepbytes}(bytes)"
    how = f"mean of {sweep.iters} eager calls"
    if sweep.replays:
        how = f"median of {sweep.replays} replays of a graph of {sweep.iters} calls"
    return [
        f"nThread 1 nGpus 1 minBytes {sweep.minbytes} maxBytes {sweep.maxbytes} step: {step} "
        f"warmup iters: {sweep.warmups} iters: {sweep.iters} agg iters: 1 "
        f"validation: {sweep.checks} graph: {sweep.replays}",
        "",
        f"Set-up: {sweep.collective} on {job.size} ranks; {job.setup}; torch {torch.__version__}",
        f"Times: {how}, on the slowest rank",
        *(f"{contender.name}: {contender.about}" for contender in contenders),
        *(f"{name} cannot run: {reason}" for name, reason in absent.items()),
        "",
    ]


if __name__ == "__main__":
    sys.exit(run(Sweep(**json.loads(sys.argv[1]))))
