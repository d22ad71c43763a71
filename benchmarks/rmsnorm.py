"""Time all_reduce_rmsnorm beside NCCL's all-reduce followed by a compiled norm, by graph replay.

Both results are checked first. The status is 1 if a launch failed, a result is wrong, the peer
could not run or the target is missed. CPU ranks run eagerly beside gloo, and have no target.
"""

import argparse
import json
from pathlib import Path

import script

from flagline.launch.arguments import number_list, whole_number
from flagline.launch.bench import placement
from flagline.launch.ranks import start_ranks

RANKS_SCRIPT = Path(__file__).with_name("rmsnorm_ranks.py")
TOKENS = [1, 4, 16, 64, 128, 256]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--ranks",
        type=number_list(2, placement.MOST_RANKS),
        default=[2, 4, 8],
        help="default: 2,4,8",
    )
    add("--tokens", type=number_list(1, 16384), default=TOKENS, help="default: 1,4,16,64,128,256")
    add("--hidden", type=whole_number(128, 24576), default=7168, help="default: 7168")
    add("--quantize", action="store_true", help="also time both with FP8 output")
    add("--rounds", type=whole_number(1), default=9, help="replays for each time (default: 9)")
    add("--device", choices=["auto", "cuda", "cpu"], default="auto")
    add("--nccl-library", metavar="PATH", help="NCCL 2.30.7 or newer, for ranks sharing a GPU")
    add("--timeout", type=whole_number(1), default=90, help="seconds a rank waits for another")
    args = parser.parse_args()
    if args.hidden % 128:
        parser.error(f"--hidden must be a multiple of 128, for the peer, not {args.hidden}")
    return args


def main() -> int:
    args = parse_arguments()
    device = placement.choose_device(args.device)
    order = {name: getattr(args, name) for name in ("tokens", "quantize", "rounds", "timeout")}
    order |= {"device": device, "hidden": args.hidden}
    # Or each rank would start a compiler for every core.
    variables = {"TORCHINDUCTOR_COMPILE_THREADS": "1", **placement.preload(args.nccl_library)}
    statuses = [
        start_ranks(
            [str(RANKS_SCRIPT), json.dumps(order)],
            ranks,
            variables=variables,
            mps=placement.needs_mps(device, ranks),
            grace=2 * args.timeout + 5,
        )
        for ranks in args.ranks
    ]
    return int(any(statuses))


if __name__ == "__main__":
    script.run(main)
