"""Measure the collectives beside their peers: speed, tiers, host time, start-up and memory.

It reports and judges nothing. The status is 1 if a part failed or any value was wrong.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import collectives_mpi
import collectives_ranks
import collectives_summary
import script
import torch

from flagline.launch.arguments import UsageError, byte_size, name_list, whole_number
from flagline.launch.bench import files, placement
from flagline.launch.ranks import start_ranks

# The parts that wait for peers come last in a launch, as a peer may wait without a deadline.
PARTS = ["startup", "memory", "tiers", "other-tiers", "host", "sweep", "others", "cpu", "mpi"]
DEFAULT_PARTS = [part for part in PARTS if part != "other-tiers"]
NEED_A_GPU = {"memory", "tiers", "other-tiers"}


class Report:
    """Launches ranks and keeps the JSON file up to date with what they measured."""

    def __init__(self, args: argparse.Namespace, folder: Path) -> None:
        self.records: list[dict[str, Any]] = []
        self._args = args
        self._folder = folder
        self._preload = placement.preload(args.nccl_library)

    def add(self, part: str, record: dict[str, Any]) -> None:
        self.records.append({"part": part, **record})
        files.write_json(self._args.json, {"torch": torch.__version__, "records": self.records})

    def skip(self, part: str, reason: str) -> None:
        self.add(part, {"ranks": 0, "finished": True, "skipped": reason})

    def run(self, device: str, ranks: int, parts: list[str]) -> None:
        """One launch, and after a part that fails another for the parts that are left."""
        variables = dict(self._preload)
        if "startup" in self._args.parts:
            # The driver keeps NVRTC's output too, and a cold start must not find it there.
            for name in ("FLAGLINE_CACHE_DIR", "CUDA_CACHE_PATH"):
                variables[name] = str(self._folder / f"{name}-{ranks}")
                Path(variables[name]).mkdir(mode=0o700, exist_ok=True)
        while parts:
            print(f"{ranks} {device} ranks: {', '.join(parts)}", flush=True)
            output = self._folder / "launch.json"
            output.write_text("{}")
            order = {
                "device": device,
                "parts": parts,
                "largest": self._args.maxbytes or self._default_largest(device, parts),
                "timeout": self._args.timeout,
                "output": str(output),
            }
            program = [collectives_ranks.__file__, json.dumps(order)]
            try:
                if parts == ["mpi"]:
                    status = collectives_mpi.start_ranks(program, ranks)
                else:
                    status = start_ranks(
                        program,
                        ranks,
                        variables=variables,
                        mps=placement.needs_mps(device, ranks),
                        grace=2 * self._args.timeout + 5,
                    )
            finally:
                saved = json.loads(output.read_text())
                for part, record in saved.items():
                    self.add(part, record)
            parts = [part for part in parts if part not in saved]
            if status and all(record["finished"] for record in saved.values()):
                failed = parts.pop(0) if parts else "shutdown"
                self.add(failed, {"ranks": ranks, "finished": False})

    @staticmethod
    def _default_largest(device: str, parts: list[str]) -> int:
        return (256 if device == "cuda" else 64 if parts == ["mpi"] else 16) << 20


def measure_all(args: argparse.Namespace, report: Report) -> None:
    device = placement.choose_device(args.device)
    parts = [part for part in PARTS if part in args.parts and part not in ("cpu", "mpi")]
    if device == "cpu":
        for part in sorted(NEED_A_GPU.intersection(parts)):
            report.skip(part, "it needs a GPU")
            parts.remove(part)
    for ranks in args.ranks:
        report.run(device, ranks, ["cold" if part == "startup" else part for part in parts])
    if "startup" in parts:
        # A warm start needs new processes, and the fewest ranks start soonest.
        report.run(device, min(args.ranks), ["warm"])
    if "cpu" in args.parts:
        report.run("cpu", 2, ["cpu"])
    if "mpi" in args.parts:
        if reason := collectives_mpi.why_not():
            report.skip("mpi", reason)
        else:
            report.run("cpu", 2, ["mpi"])


def show(path: str) -> int:
    """Print the summary of a saved run, and return the status that the run had."""
    try:
        records = json.loads(Path(path).read_bytes())["records"]
        summary, status = "\n".join(collectives_summary.summarize(records)), status_of(records)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} is not a file that this script wrote: {error!r}") from None
    print(summary)
    return status


def status_of(records: list[dict[str, Any]]) -> int:
    return int(any(not r["finished"] or collectives_summary.any_wrong(r) for r in records))


def parse_arguments() -> argparse.Namespace:
    def rank_counts(text: str) -> list[int]:
        return list(dict.fromkeys(map(whole_number(2, placement.MOST_RANKS), text.split(","))))

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--parts",
        type=name_list(PARTS),
        default=DEFAULT_PARTS,
        help=f"any of {','.join(PARTS)}, or all (default: all but other-tiers)",
    )
    add("--ranks", type=rank_counts, default=[2, 4, 8], help="rank counts (default: 2,4,8)")
    add("--device", choices=["auto", "cuda", "cpu"], default="auto")
    add("-e", "--maxbytes", type=byte_size, help="the last size (default: 256M; less on CPU)")
    add("--nccl-library", metavar="PATH", help="NCCL 2.30.7 or newer, for ranks sharing a GPU")
    add("--timeout", type=whole_number(1), default=30, help="seconds a rank waits for another")
    add("--json", default="collectives.json", help="every figure (default: %(default)s)")
    add("--plot", metavar="FILE", help="draw the sweep into a .png, .svg or .pdf")
    add("--force", action="store_true", help="replace output files that exist")
    add("--show", metavar="FILE", help="print the summary of a saved run, and measure nothing")
    args = parser.parse_args()
    if args.maxbytes is not None and (args.maxbytes < 1024 or args.maxbytes.bit_count() != 1):
        parser.error(f"-e must be a power of two of at least 1K, got {args.maxbytes}")
    if args.plot and ("sweep" not in args.parts or args.show is not None):
        parser.error("--plot draws the sweep as it is measured, which these flags leave out")
    return args


def main() -> int:
    began = time.perf_counter()
    args = parse_arguments()
    if args.show is not None:
        return show(args.show)
    files.check_outputs(args.json, args.plot, args.force)
    with tempfile.TemporaryDirectory(prefix="flagline-benchmark-") as folder:
        report = Report(args, Path(folder))
        try:
            measure_all(args, report)
        finally:
            print("\n".join(collectives_summary.summarize(report.records)), flush=True)
    if args.plot and (rows := collectives_summary.rows_of(report.records, "sweep")):
        setups = (r["setup"] for r in report.records if r["part"] == "sweep" and "setup" in r)
        files.write_plot(args.plot, rows, "\n".join(dict.fromkeys(setups)))
    print(f"Wrote {args.json} after {time.perf_counter() - began:.0f} s")
    return status_of(report.records)


if __name__ == "__main__":
    script.run(main)
