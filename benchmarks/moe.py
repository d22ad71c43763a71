"""Check and time FusedMoE: one rank beside MegaMoE and transformers, and several beside NCCL.

The first and the last timed results are compared, token by token, with the unfused bf16 layer. The
status is 1 if one is wrong, a launch fails, or on a GPU a target is missed or its peer cannot run.
"""

import argparse
import json
from pathlib import Path

import script

from flagline.launch.arguments import UsageError, number_list, whole_number
from flagline.launch.bench import placement
from flagline.launch.ranks import start_ranks

RANKS_SCRIPT = Path(__file__).with_name("moe_ranks.py")
HIDDEN_SIZES = (256, 2048, 7168)  # each names a layer in moe_ranks.py


def launch(args: argparse.Namespace, device: str, ranks: int) -> int:
    hidden, tokens = [2048, 7168] if ranks == 1 else [2048], [8, 128, 4096]
    if ranks > 1:
        tokens = [8, 32, 128, 1024, 4096]
    if device == "cpu":
        hidden, tokens = [256], [8]
    order = {
        "device": device,
        "hidden": args.hidden or hidden,
        "tokens": args.tokens or tokens,
        "rounds": args.rounds,
        "stages": args.stages,
        "timeout": args.timeout,
    }
    return start_ranks(
        [str(RANKS_SCRIPT), json.dumps(order)],
        ranks,
        variables=placement.preload(args.nccl_library) if ranks > 1 else {},
        mps=placement.needs_mps(device, ranks),
        grace=2 * args.timeout + 5,
    )


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", type=number_list(1, 8), default=[1, 2, 4, 8], help="default: 1,2,4,8")
    add("--hidden", type=number_list(1, 7168), help="default: 2048, and on one rank 7168 too")
    add("--tokens", type=number_list(1, 16384), help="on each rank (default: from 8 to 4096)")
    add("--rounds", type=whole_number(1), default=15, help="replays for each time (default: 15)")
    add("--stages", action="store_true", help="also time each of the layer's stages")
    add("--device", choices=["auto", "cuda", "cpu"], default="auto")
    add("--nccl-library", metavar="PATH", help="NCCL 2.30.7 or newer, for ranks sharing a GPU")
    add("--timeout", type=whole_number(1), default=60, help="seconds a rank waits for another")
    args = parser.parse_args()
    if not set(args.hidden or ()) <= set(HIDDEN_SIZES):
        parser.error(f"--hidden takes any of {HIDDEN_SIZES}, not {args.hidden}")
    return args


def main() -> int:
    args = parse_arguments()
    device = placement.choose_device(args.device)
    if device == "cpu" and set(args.hidden or ()) - {256}:
        raise UsageError("CPU ranks only try the benchmark out, with --hidden 256")
    statuses = [launch(args, device, ranks) for ranks in args.ranks]
    return int(any(statuses))


if __name__ == "__main__":
    script.run(main)
