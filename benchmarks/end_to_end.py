"""Time the examples' decode loop and DDP step on a "flagline" group and on NCCL (gloo on CPU).

It reports and judges nothing. The status is 1 if a launch failed, the peer could not run, or the
two groups' outputs differ.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import script
import torch

from flagline.launch.arguments import name_list, number_list, whole_number
from flagline.launch.bench import files, placement
from flagline.launch.ranks import start_ranks

WORKLOADS = ["decode", "ddp"]
RANKS_SCRIPT = Path(__file__).with_name("end_to_end_ranks.py")


def launch(args: argparse.Namespace, device: str, ranks: int) -> dict[str, Any]:
    """One launch's record, with the rows that it finished even if it then failed."""
    print(f"{ranks} {device} ranks: {', '.join(args.workloads)}", flush=True)
    with tempfile.TemporaryDirectory(prefix="flagline-benchmark-") as folder:
        output = Path(folder, "launch.json")
        output.write_text("{}")
        order = {
            "device": device,
            "workloads": args.workloads,
            "model": args.model or ("full" if device == "cuda" else "small"),
            "batches": args.batches,
            "rounds": args.rounds,
            "timeout": args.timeout,
            "output": str(output),
        }
        status = start_ranks(
            [str(RANKS_SCRIPT), json.dumps(order)],
            ranks,
            variables=placement.preload(args.nccl_library),
            mps=placement.needs_mps(device, ranks),
            grace=2 * args.timeout + 5,
        )
        saved = json.loads(output.read_text())
    return {"ranks": ranks, "finished": status == 0, "rows": [], **saved}


def describe(record: dict[str, Any]) -> list[str]:
    lines = ["", f"{record['ranks']} ranks; {record.get('setup', 'nothing was measured')}"]
    if "peer" in record:
        lines.append(f"  peer: {record['peer']}")
    for row in record["rows"]:
        case = f"{row['workload']}, batch {row['batch']}, {row['mode']}"
        times = "  ".join(f"{name} {time:9.1f} us" for name, time in row["step_us"].items())
        lines.append(f"  {case:<24}  {times}")
        if "speedup" in row:
            verdict = "agree" if row["agree"] else "DIFFER"
            lines[-1] += f"  {row['speedup']:.2f}x  outputs {verdict} ({row['difference']})"
        if "peer_left_out" in row:
            lines[-1] += f"  ({row['peer_left_out']})"
    if not record["finished"]:
        lines.append("  The launch FAILED; its error is above.")
    return lines


def is_sound(record: dict[str, Any]) -> bool:
    return record["finished"] and all(
        row.get("agree") or "peer_left_out" in row for row in record["rows"]
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--workloads", type=name_list(WORKLOADS), default=WORKLOADS, help="any of decode,ddp")
    add(
        "--ranks",
        type=number_list(2, placement.MOST_RANKS),
        default=[2, 4, 8],
        help="default: 2,4,8",
    )
    add(
        "--batches",
        type=number_list(1, 1024),
        default=[1, 4, 16],
        help="for decode (default: 1,4,16)",
    )
    add("--model", choices=["full", "small"], help="default: full on a GPU; the examples' on CPU")
    add(
        "--rounds",
        type=whole_number(1),
        default=6,
        help="turns for each group, and 4 times as many for the small DDP step (default: 6)",
    )
    add("--device", choices=["auto", "cuda", "cpu"], default="auto")
    add("--nccl-library", metavar="PATH", help="NCCL 2.30.7 or newer, for ranks sharing a GPU")
    add("--timeout", type=whole_number(1), default=30, help="seconds a rank waits for another")
    add("--json", default="end_to_end.json", help="every figure (default: %(default)s)")
    add("--force", action="store_true", help="replace the JSON file if it exists")
    return parser.parse_args()


def main() -> int:
    args = parse_arguments()
    files.check_outputs(args.json, None, args.force)
    device = placement.choose_device(args.device)
    records = []
    try:
        for ranks in args.ranks:
            records.append(launch(args, device, ranks))
            files.write_json(args.json, {"torch": torch.__version__, "records": records})
    finally:
        print("\n".join(line for record in records for line in describe(record)), flush=True)
    print(f"Times are medians, for one step on the slowest rank. Wrote {args.json}")
    return int(not all(map(is_sound, records)))


if __name__ == "__main__":
    script.run(main)
