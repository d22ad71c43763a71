"""Sparse decode on one GPU: tables of its times beside FlashMLA, a copy and its own choices."""

import argparse
import importlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flagline.kernels.attention import blocks, cache, launchers, pack_kv
from flagline.kernels.attention.launchers import DEFAULT_RULE, Rule
from flagline.kernels.runtime import jit
from flagline.launch.errors import UsageError
from flagline.launch.measure.attention_case import Case, Selection, Work
from flagline.launch.measure.timing import Timer

TOKENS, PAGE_TOKENS = 2**20, 64
PEER = "FlashMLA"
PEER_CASES = [(64, 8), (64, 32), (64, 48), (64, 128), (128, 256)]  # heads and rows
V4_WINDOW = 128
# Heads, rows, and the second cache's top-k and page size.
V4_CASES = [
    (64, 8, 512, 64),
    (64, 32, 512, 64),
    (64, 128, 512, 64),
    (64, 128, 256, 2),
    (128, 128, 1024, 64),
    (8, 32, 512, 64),
    (16, 128, 1024, 64),
]
# For each narrow block's heads, what a line of the table of blocks changes in the default.
CHANGES: dict[int, list[dict[str, Any]]] = {
    8: [
        {"stages": 3},
        {"teams": 3},
        {"teams": 3, "stages": 3},
        {"spread_rows": 0},
        {"spread_rows": 4},
    ],
    16: [{"stages": 2}, {"teams": 2}, {"spread_rows": 0}, {"spread_rows": 4}],
}


def candidates(heads: int) -> dict[str, blocks.Block]:
    """The default for that many heads, and its rivals."""
    usual = blocks.block_for(heads)
    return {"default": usual} | {
        " ".join(f"{name}={value}" for name, value in change.items()): usual._replace(**change)
        for change in CHANGES[usual.heads]
    }


def _cell(time: float, groups: int) -> str:
    return f"{time:8.1f} ({groups:>2})"


class Tables:
    """Each table's method prints it, and yields whether each line's results were right."""

    def __init__(self, args: argparse.Namespace, device: torch.device) -> None:
        self.args, self.device, self.timer = args, device, Timer(args.rounds)
        self.kv = self._cache(args.format, PAGE_TOKENS)

    def peer(self) -> Iterator[bool]:
        peer = self._find_peer(self.args.format)
        print(f"heads  rows {PEER:>9} {'divisor':>13} {'uneven':>20}")
        for case in itertools.starmap(self._case, PEER_CASES):
            splits = [case.groups(Rule.DIVISOR), case.groups(Rule.UNEVEN)]
            works: dict[int | str, Work] = {groups: case.ours(groups) for groups in sorted(splits)}
            times = case.measure(works | ({PEER: case.theirs(peer)} if peer else {}))
            cells = [f"{times[PEER]:9.1f}" if peer else f"{'N/A':>9}"]
            for groups in splits:
                ratio = f"{times[PEER] / times[groups]:5.2f}x" if peer else f"{'N/A':>6}"
                cells += [_cell(times[groups], groups), ratio]
            yield case.report(cells)

    def heads(self) -> Iterator[bool]:
        print(f"heads  rows {'default':>13} {'wide kernel':>13} speed-up {'copy':>8} of a copy")
        for case in self._cases([8, 16], [1, 2, 4, 8, 16, 32, 64, 128]):
            groups, wide_groups = case.groups(DEFAULT_RULE), case.groups(DEFAULT_RULE, blocks.WIDE)
            works = {"default": case.ours(groups), "wide": case.ours(wide_groups, blocks.WIDE)}
            times, copy = case.measure(works), case.time_copy()
            ours, wide = times["default"], times["wide"]
            cells = [_cell(ours, groups), _cell(wide, wide_groups), f"{wide / ours:7.2f}x"]
            yield case.report([*cells, f"{copy:8.1f}", f"{copy / ours:9.0%}"])

    def v4(self) -> Iterator[bool]:
        peer, window = self._find_peer("v4"), Selection(self._cache("v4", PAGE_TOKENS), V4_WINDOW)
        extras = {size: self._cache("v4", size) for size in sorted({c[-1] for c in V4_CASES})}
        print(f"V4's cache: a window of {V4_WINDOW} tokens, a second cache, lengths and a sink.")
        titles = f"{'Flagline':>13} {PEER:>9} speed-up {'copy':>8} of a copy"
        print("heads  rows top-k page", titles)
        for heads, rows, top_k, size in V4_CASES:
            case = Case([window, Selection(extras[size], top_k)], "v4", heads, rows, self.timer)
            groups = case.groups(DEFAULT_RULE)
            works = {"Flagline": case.ours(groups)}
            if peer and _runs(theirs := case.theirs(peer)):
                works[PEER] = theirs
            times, copy = case.measure(works), case.time_copy()
            ours, beside = times["Flagline"], f"{'N/A':>9} {'N/A':>8}"
            if PEER in times:
                beside = f"{times[PEER]:9.1f} {times[PEER] / ours:7.2f}x"
            cells = [f"{top_k:>5} {size:>4}", _cell(ours, groups), beside]
            yield case.report([*cells, f"{copy:8.1f}", f"{copy / ours:9.0%}"])

    def splits(self) -> Iterator[bool]:
        titles = (*Rule.__members__, "best", "default/best")
        print("heads  rows", *(f"{title.lower():>13}" for title in titles))
        for case in self._cases([8, 16, 32, 64], [4, 8, 16, 24, 32, 48, 65]):
            picks = [case.groups(rule) for rule in Rule]
            splits = sorted({*range(1, launchers.count_tiles(case.top_ks) + 1), *picks})
            times = case.measure({groups: case.ours(groups) for groups in splits})
            best = min(splits, key=times.__getitem__)
            cells = [_cell(times[groups], groups) for groups in (*picks, best)]
            yield case.report([*cells, f"{times[case.groups(DEFAULT_RULE)] / times[best]:12.2f}x"])
            if self.args.verbose:
                print(" " * 11, *(f"{groups}:{times[groups]:.1f}" for groups in splits))

    def blocks(self) -> Iterator[bool]:
        if (most := max(self.args.heads or [1])) > max(CHANGES):
            raise UsageError(f"--only blocks takes up to {max(CHANGES)} heads, not {most}")
        caches = {"time": self.kv}
        if self.args.format == "scaled":
            caches = {"2^n": self.kv, "any": self._cache("scaled", PAGE_TOKENS, power_of_two=False)}
            print("The narrow kernel, with scales that are powers of two, and with any scales.")
        print("heads  rows", *(f"{title:>8}" for title in caches), "groups  change")
        shapes = itertools.product(self.args.heads or [8, 16], self.args.rows or [1, 2, 4, 16, 128])
        for heads, rows in shapes:
            cases = [self._case(heads, rows, kv) for kv in caches.values()]
            rivals = candidates(heads)
            groups = {name: cases[0].groups(DEFAULT_RULE, rivals[name]) for name in rivals}
            columns = [
                case.measure({name: case.ours(groups[name], rivals[name]) for name in rivals})
                for case in cases
            ]
            faults = [fault for case in cases for fault in case.faults]
            for name in rivals:
                cases[0].faults = [fault for fault in faults if f" with {name} (" in fault]
                cells = [f"{times[name]:8.1f}" for times in columns]
                yield cases[0].report([*cells, f"{groups[name]:>6}", f" {name:<16}"])

    def _cache(self, kv_format: str, page_tokens: int, power_of_two: bool = True) -> torch.Tensor:
        """By default scales are powers of two, as in FlashMLA's own tests."""
        shape = TOKENS // page_tokens, page_tokens, cache.WIDTHS[kv_format][0]
        keys = torch.randn(shape, device=self.device, dtype=torch.bfloat16) / 10
        return pack_kv(keys, kv_format=kv_format, power_of_two=power_of_two and kv_format != "raw")

    def _case(self, heads: int, rows: int, kv: torch.Tensor | None = None) -> Case:
        selection = Selection(self.kv if kv is None else kv, self.args.top_k)
        return Case([selection], self.args.format, heads, rows, self.timer)

    def _cases(self, heads: Sequence[int], rows: Sequence[int]) -> Iterator[Case]:
        shapes = itertools.product(self.args.heads or heads, self.args.rows or rows)
        return itertools.starmap(self._case, shapes)

    def _find_peer(self, kv_format: str) -> Any:
        """FlashMLA's module, or None: after a line that says why, unless it was not wanted."""
        if not self.args.compare:
            return None
        if kv_format == "raw":
            print(f"{PEER} is left out: it has no raw format")
            return None
        try:
            return importlib.import_module("flash_mla")
        except ImportError as error:
            print(f"{PEER} is left out: {error}; pip install --no-deps sgl-flash-mla==1.0.0")
            return None


def _runs(peer: Work) -> bool:
    """Not every build of FlashMLA has V4's format for Hopper."""
    try:
        peer()
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        print(f"{PEER} refused the next line's call, which is beside a copy only: {reason}")
        return False
    return True


def run(args: argparse.Namespace, device: torch.device) -> bool:
    """Prints the tables, and returns whether every result was right."""
    torch.manual_seed(0)
    tables = Tables(args, device)
    print(f"{jit.gpu(device).name}, torch {torch.__version__}, top-k {args.top_k}")
    print(f"Microseconds, and (groups). The default rule is {DEFAULT_RULE.name.lower()}.")
    names = [args.only] if args.only else ["peer", "heads", "v4", "splits"]
    verdicts = [right for name in names for right in getattr(tables, name)()]
    return all(verdicts)
