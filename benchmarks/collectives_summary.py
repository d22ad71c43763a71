"""The tables that collectives.py ends with."""

import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any

from flagline.launch.bench import table
from flagline.launch.bench.results import FLAGLINE, HALVES, Row, count_wrong, names, speedup

MIB = 1 << 20
_SHORT = {"all_gather": "AG", "reduce_scatter": "RS", "broadcast": "BC", "all_to_all": "A2A"}
Record = dict[str, Any]


def rows_of(records: list[Record], part: str) -> list[Row]:
    return [row for record in records if record["part"] == part for row in record.get("rows", [])]


def any_wrong(record: Record) -> bool:
    rows = record.get("rows", [])
    return bool(record.get("wrong")) or any(count_wrong(rows, name) for name in names(rows))


def summarize(records: list[Record]) -> Iterator[str]:
    for setup in dict.fromkeys(record["setup"] for record in records if "setup" in record):
        yield f"\n== {setup} =="
        here = [record for record in records if record.get("setup") == setup]
        if rows := rows_of(here, "sweep"):
            yield from _sweep(rows)
        if rows := rows_of(here, "tiers"):
            yield from _tiers(rows)
        if rows := rows_of(here, "others"):
            yield from _others(rows)
        if rows := rows_of(here, "other-tiers"):
            yield from _other_tiers(rows)
        if rows := rows_of(here, "mpi"):
            yield from _mpi(rows)
        if rows := rows_of(here, "cpu"):
            yield "\nEager dist.all_reduce, 2 CPU ranks, float: microseconds a call"
            yield from _across(rows, "gloo")
        yield ""
        yield from sorted(filter(None, map(_line, here)))
    yield from dict.fromkeys(note for record in records for note in _notes(record))


def _group(rows: list[Row], label: Callable[[Row], str]) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(label(row), []).append(row)
    return groups


def _series(rows: list[Row]) -> dict[str, list[Row]]:
    short = {"bfloat16": "bf16", "float": "fp32"}
    return _group(rows, lambda row: f"{row['ranks']} x {short[row['type']]}")


def _sizes(rows: list[Row]) -> list[str]:
    """The powers of two that were asked for, before a share was rounded down."""
    return [table.short_size(1 << (row["bytes"] - 1).bit_length()) for row in rows]


def _short(time: float) -> str:
    return f"{time:.1f}" if time < 99.95 else f"{time:.0f}"


def _tight(cells: list[list[str]]) -> list[str]:
    return table.columns(cells, gap=" ")


def _grid(series: dict[str, list[Row]], cells: dict[str, list[str]]) -> list[list[str]]:
    """A line a size and a column a series; a series that was cut short ends in dashes."""
    sizes = _sizes(max(series.values(), key=len))
    lines = itertools.zip_longest(sizes, *cells.values(), fillvalue="-")
    return [["ranks", *series], *map(list, lines)]


def _time(row: Row, name: str) -> float:
    return max(row["results"][name][half]["time_us"] for half in HALVES)


def _times_and_ratios(series: dict[str, list[Row]]) -> list[list[str]]:
    cells = {
        label: [f"{_short(_time(r, FLAGLINE))} {table.ratio_cell(speedup(r))}" for r in column]
        for label, column in series.items()
    }
    lines = _grid(series, cells)
    known = [list(filter(None, map(speedup, column))) for column in series.values()]
    for title, figure in (("min", min), ("mean", statistics.geometric_mean)):
        lines.append([title, *(table.ratio_cell(figure(r) if r else None) for r in known)])
    return lines


def _sweep(rows: list[Row]) -> Iterator[str]:
    yield "\nall_reduce: Flagline's microseconds a call, and its speed-up over the fastest peer"
    yield "(each the worse of in place and out of place; means are geometric)"
    yield from table.columns(_times_and_ratios(_series(rows)))
    yield f"Over the fastest peer: {table.spread(map(speedup, rows))}"
    small = [speedup(row, over=["nccl"]) for row in rows if row["bytes"] <= 2 * MIB]
    if any(small):
        yield f"Over NCCL up to 2M: {table.spread(small)}"
    if blocks := _all_blocks(rows):
        yield blocks


def _others(rows: list[Row]) -> Iterator[str]:
    peer = ", ".join(name for name in names(rows) if name != FLAGLINE) or "no peer"
    yield f"\nbf16: Flagline's microseconds a call and its speed-up over {peer}, the worse form's"
    collectives = _group(rows, lambda row: row["collective"])
    ordered = [row for found in collectives.values() for row in found]
    series = _group(ordered, lambda row: f"{row['ranks']} {_SHORT[row['collective']]}")
    yield from _tight(_times_and_ratios(series))
    for name, found in collectives.items():
        yield f"{_SHORT[name]} is {name}: {table.spread(map(speedup, found))}"
        if blocks := _all_blocks(found):
            yield f"  {blocks}"


def _all_blocks(rows: list[Row]) -> str | None:
    if rows[0]["results"][FLAGLINE]["in_place"]["blocks"] == 0:
        return None
    by_ranks = _group(rows, lambda row: str(row["ranks"]))
    used = (
        f"{name} {'/'.join(_blocks(found, name) for found in by_ranks.values())}"
        for name in names(rows)
    )
    return f"Blocks a rank, {'/'.join(by_ranks)} ranks: {', '.join(used)}"


def _blocks(rows: list[Row], name: str) -> str:
    if name not in names(rows):
        return "none"
    results = [row["results"][name] for row in rows if name in row["results"]]
    counts = [count for r in results if (count := r["in_place"]["blocks"]) is not None]
    return f"{min(counts)}-{max(counts)}" if counts else "unknown"


def _tiers(rows: list[Row]) -> Iterator[str]:
    series = _series(rows)
    yield "\nall_reduce with each tier forced: microseconds a call, ll128/warpsync"
    cells = {label: [_each_time(row) for row in column] for label, column in series.items()}
    lines = _grid(series, cells)
    crossings, margins = ["warpsync wins from"], ["least gain, 4M-32M"]
    for column in series.values():
        gains = [(row["bytes"], _time(row, "ll128") / _time(row, "warpsync")) for row in column]
        wins = [size for size, _ in itertools.takewhile(lambda g: g[1] > 1, reversed(gains))]
        crossings.append(table.short_size(min(wins)) if wins else "never")
        margins.append(table.ratio_cell(min((g for s, g in gains if s >= 4 * MIB), default=None)))
    yield from table.columns([*lines, crossings, margins])


def _each_time(row: Row) -> str:
    return "/".join(_short(_time(row, name)) for name in row["results"])


def _other_tiers(rows: list[Row]) -> Iterator[str]:
    yield "\nbf16, out of place, each tier forced: microseconds a call, ll128/warpsync/bulk"
    yield "(broadcast is in place: one-shot, then two-shot)"
    for ranks, found in _group(rows, lambda row: f"n={row['ranks']}").items():
        series = _group(found, lambda row: row["collective"])
        cells = {name: list(map(_each_time, column)) for name, column in series.items()}
        if "broadcast" in cells:
            forms = (cell.split("/") for cell in cells["broadcast"])
            cells["broadcast"] = [f"{'/'.join(t[:3])} {'/'.join(t[3:])}" for t in forms]
        lines = _grid(series, cells)
        lines[0][0] = ranks
        yield from _tight(lines)


def _across(rows: list[Row], peer: str) -> list[str]:
    """A column a size, which suits a single series."""
    return _tight(
        [
            ["size", *_sizes(rows)],
            *([name, *(_short(_time(row, name)) for row in rows)] for name in (FLAGLINE, peer)),
            ["speed-up", *(table.ratio_cell(speedup(row)) for row in rows)],
        ]
    )


def _mpi(rows: list[Row]) -> Iterator[str]:
    yield "\nall_reduce of float NumPy arrays, 2 ranks under mpirun: microseconds, the worse form's"
    yield from _across(rows, "mpi4py")
    if large := [row for row in rows if row["bytes"] >= 64 << 10]:
        yield f"Over mpi4py from 64K: {table.spread(map(speedup, large))}"


def _line(record: Record) -> str | None:
    ranks = f"{record['ranks']} ranks"
    if "seconds" in record:
        return f"Start-up, {record['part']} cache, {ranks}: {record['seconds']:.2f} s"
    if "time_us" in record:
        times = ", ".join(f"{name} {time:.1f} us" for name, time in record["time_us"].items())
        return f"Host time of an eager 1K dist.all_reduce, {ranks}: {times}"
    if "scratch_bytes" in record:
        return (
            f"Scratch a rank, {ranks}: {record['scratch_bytes'] / MIB:.1f} MiB; calls of every "
            f"size then took {record['growth_bytes']} more bytes and made "
            f"{record['torch_allocations']} torch allocations"
        )
    return None


def _notes(record: Record) -> Iterator[str]:
    ranks = f"{record['ranks']} ranks"
    for name, about in record.get("contenders", {}).items():
        if name in ("nccl", "mpi4py"):
            # The version and the block limit; the JSON has the other settings.
            words = about.split(";")[0].split()
            kept = (word for word in words if "=" not in word or "MAX_CTAS" in word)
            yield f"{name}, {ranks}: {' '.join(kept)}"
    for name, reason in record.get("absent", {}).items():
        yield f"{name} cannot run with {ranks}: {reason}"
    if "skipped" in record:
        yield f"Not run: {record['part']}, because {record['skipped']}"
    elif not record["finished"]:
        yield f"FAILED: {record['part']}, {ranks}; the error is above"
    if record.get("wrong"):
        yield f"{record['part']}, {ranks}: flagline gave WRONG values"
    for remark in table.remarks(record.get("rows", [])):
        yield f"{record['part']}, {ranks}: {remark}"
