"""Run the fused MoE layer over several ranks, check it, and time its stages."""

import argparse
import importlib
import json

from flagline.launch.arguments import UsageError, whole_number
from flagline.launch.bench import placement
from flagline.launch.mps import MpsError
from flagline.launch.ranks import start_ranks

# By name, so that the other commands do not pay for importing the layer.
_RANK_MODULE = "flagline.launch.demo.rank"
MODELS = ("small", "qwen3", "mixtral", "deepseek")
_DEFAULTS = {"cpu": ("small", 32), "cuda": ("qwen3", 128)}
_MOST_TOKENS = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no GPU it runs a small layer on the CPU references and CPU collectives."
    placement.add_ranks_flag(parser)
    add = parser.add_argument
    add(
        "--model",
        choices=MODELS,
        help="whose layer to build, with random weights (default: qwen3; small on the CPU)",
    )
    add(
        "--tokens",
        type=whole_number(1, _MOST_TOKENS),
        metavar="N",
        help="tokens on each rank (default: 128; 32 on the CPU)",
    )
    add("--device", choices=["auto", "cuda", "cpu"], default="auto", help="where tensors live")
    add(
        "--timeout",
        type=whole_number(1, 86400),
        default=120,
        metavar="N",
        help="seconds that a rank waits for another (default: 120)",
    )


def main(args: argparse.Namespace) -> int:
    device = placement.choose_device(args.device)
    model, tokens = _DEFAULTS[device]
    if device == "cpu" and args.model not in (None, model):
        raise UsageError(f"--model {args.model} needs a GPU; CPU ranks run --model {model}")
    order = {
        "device": device,
        "model": args.model or model,
        "tokens": args.tokens or tokens,
        "timeout": args.timeout,
    }
    if (launched := placement.launcher_size()) is not None:
        if args.ranks not in (None, launched):
            raise UsageError(f"--ranks is {args.ranks}, but the launcher started {launched}")
        return int(importlib.import_module(_RANK_MODULE).run(**order))
    ranks = args.ranks or placement.default_ranks(device)
    try:
        return start_ranks(
            ["-m", _RANK_MODULE, json.dumps(order)],
            ranks,
            mps=placement.needs_mps(device, ranks),
            grace=2 * args.timeout + 5,
        )
    except MpsError as error:
        raise UsageError(f"{error} --device cpu and one rank a GPU need no MPS.") from None
