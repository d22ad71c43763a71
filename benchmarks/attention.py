"""Check and time sparse decode on one GPU, beside FlashMLA and with every split.

Each result is first compared with fp64 attention. Each time is the median of CUDA graph replays
from a flushed L2. The status is 1 if a result is wrong, or the default rule misses a target.
"""

import argparse
import functools
import importlib
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from single_gpu import Timer

from flagline.kernels import jit
from flagline.kernels.attention import cache, launchers, pack_kv
from flagline.kernels.attention.launchers import DEFAULT_RULE, Rule

DEVICE = "cuda"
TOKENS, PAGE_TOKENS, WIDTH = 2**20, 64, 576
SCALE = WIDTH**-0.5
PEER_CASES = [(64, 8), (64, 32), (64, 48), (64, 128), (128, 256)]  # heads and rows


class Case:
    """Random queries and indices for one cache, and the right answer."""

    def __init__(self, kv: torch.Tensor, heads: int, rows: int, top_k: int, timer: Timer) -> None:
        self.kv, self.timer, self.faults = kv, timer, []
        self.title = f"{heads:>5} {rows:>5}"
        self.q = torch.randn(rows, heads, WIDTH, device=kv.device).bfloat16()
        self.indices = torch.randint(len(kv), (rows, top_k), device=kv.device, dtype=torch.int32)
        self.scaled = kv.shape[1] != WIDTH
        keys = cache.unpack(kv[self.indices], self.scaled).double()
        scores = self.q.double() @ keys.mT * SCALE
        self.out, self.lse = scores.softmax(-1) @ keys[..., : cache.VALUES], scores.logsumexp(-1)
        self.times: dict[int, float] = {}
        self.peer_time = math.nan

    def groups(self, rule: Rule) -> int:
        sms = jit.gpu(self.q.device).sms
        return launchers.count_groups(rule, *self.q.shape[:2], self.indices.shape[1], sms)

    def measure(self, splits: Iterable[int], peer: Any = None) -> None:
        """All in turns, so that a drifting clock favours none. Rules that agree share a time."""
        arguments = (self.q, self.kv, self.indices, SCALE, self.scaled)
        splits = sorted(set(splits))
        works = {
            f"{groups} groups": functools.partial(launchers.sparse_decode, *arguments, groups)
            for groups in splits
        }
        if peer:
            works["FlashMLA"] = self.call_of(peer)
        for who, work in works.items():
            self.check(*work(), who)
        times = self.timer.in_turns(list(works.values()))
        self.peer_time = times.pop() if peer else math.nan
        self.times = dict(zip(splits, times, strict=True))

    def call_of(self, peer: Any) -> Callable[[], Any]:
        """Its padding and its schedule are made once, and not timed."""
        padding = -self.indices.shape[1] % 64
        return functools.partial(
            peer.flash_mla_with_kvcache,
            self.q[:, None],
            self.kv.view(-1, PAGE_TOKENS, 1, self.kv.shape[1]),
            None,
            None,
            cache.VALUES,
            peer.get_mla_metadata()[0],
            softmax_scale=SCALE,
            is_fp8_kvcache=True,
            indices=torch.nn.functional.pad(self.indices, (0, padding), value=-1)[:, None],
            use_legacy=True,
        )

    def check(self, out: torch.Tensor, lse: torch.Tensor, who: str) -> None:
        """The tolerances are FlashMLA's."""
        out, lse = out.reshape(self.out.shape).double(), lse.reshape(self.lse.shape)
        close = (out - self.out).abs() <= (self.out.abs() * 2.01 / 128).clamp(min=1e-3)
        close_lse = (lse - self.lse).abs() <= (self.lse.abs() * 8.01 / 65536).clamp(min=1e-6)
        cosine = float((out - self.out).square().sum() / (out**2 + self.out**2).sum())
        if not (close.all() and close_lse.all() and cosine <= 5e-6):
            counts = f"{int((~close).sum())} outputs, {int((~close_lse).sum())} LSEs"
            self.faults.append(f"WRONG with {who} ({counts}, cosine difference {cosine:.1e})")

    def cell(self, groups: int) -> str:
        return f"{self.times[groups]:8.1f} ({groups:>2})"

    def report(self, cells: list[str]) -> bool:
        print(self.title, *cells, "", "; ".join(self.faults[:3]) or "ok", flush=True)
        return not self.faults


def beside_peer(case: Case, peer: Any) -> bool:
    splits = [case.groups(Rule.DIVISOR), case.groups(Rule.UNEVEN)]
    case.measure(splits, peer)
    theirs = case.peer_time
    cells = [f"{theirs:9.1f}"]
    for groups in splits:
        cells += [case.cell(groups), f"{theirs / case.times[groups]:5.2f}x"]
    target = 1.2 if len(case.q) <= 48 else 1.0
    if theirs < target * case.times[case.groups(DEFAULT_RULE)]:
        case.faults.append(f"under {target}x")
    return case.report(cells)


def across_splits(case: Case, verbose: bool) -> bool:
    splits = range(1, launchers.count_tiles(case.indices.shape[1]) + 1)
    case.measure(splits)
    best = min(splits, key=case.times.__getitem__)
    chosen = case.times[case.groups(DEFAULT_RULE)]
    if chosen > case.times[case.groups(Rule.HALVING)]:
        case.faults.append("slower than halving")
    if chosen > 1.05 * case.times[best]:
        case.faults.append(f"{chosen / case.times[best] - 1:.0%} over the best")
    passed = case.report([case.cell(groups) for groups in (*map(case.groups, Rule), best)])
    if verbose:
        print(" " * 11, *(f"{groups}:{case.times[groups]:.1f}" for groups in splits))
    return passed


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> tuple[argparse.Namespace, Any]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["peer", "splits"], help="print one of the two tables")
    parser.add_argument("--no-peer", action="store_true", help="time its cases without FlashMLA")
    parser.add_argument("--format", choices=cache.FORMATS, default="scaled")
    parser.add_argument("--top-k", type=positive, default=2051)
    sweep = {"type": positive, "nargs": "+", "help": "for the table of splits"}
    parser.add_argument("--heads", default=[8, 16, 32, 64], **sweep)
    parser.add_argument("--rows", default=[4, 8, 16, 24, 32, 48, 65], **sweep)
    parser.add_argument("--rounds", type=positive, default=20, help="replays for each time")
    parser.add_argument("--verbose", action="store_true", help="print the time of every split")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    if args.only == "splits" or args.no_peer:
        return args, None
    if args.format != "scaled":
        parser.error(f"FlashMLA has no {args.format} format: pass --no-peer")
    try:
        return args, importlib.import_module("flash_mla")
    except ImportError as error:
        parser.error(f"{error}: pip install --no-deps sgl-flash-mla==1.0.0, or pass --no-peer")


def main() -> int:
    args, peer = parse_arguments()
    torch.manual_seed(0)
    timer, passed = Timer(args.rounds), []
    keys = torch.randn(TOKENS, WIDTH, device=DEVICE, dtype=torch.bfloat16) / 10
    # Scales that are powers of two, as in FlashMLA's own tests.
    kv = pack_kv(keys, kv_format=args.format, power_of_two=args.format == "scaled")
    make = functools.partial(Case, kv, top_k=args.top_k, timer=timer)
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, top-k {args.top_k}")
    print(f"Microseconds, and (groups). The default rule is {DEFAULT_RULE.name.lower()}.")
    if args.only != "splits":
        print(f"heads  rows {'FlashMLA':>9} {'divisor':>13} {'uneven':>20}")
        passed += [beside_peer(make(heads, rows), peer) for heads, rows in PEER_CASES]
    if args.only != "peer":
        print("heads  rows", *(f"{name.lower():>13}" for name in (*Rule.__members__, "best")))
        shapes = [(heads, rows) for heads in args.heads for rows in args.rows]
        passed += [across_splits(make(*shape), args.verbose) for shape in shapes]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
