"""The tables that all_reduce.py ends with."""

import itertools
import statistics
from collections.abc import Iterator
from typing import Any

from flagline.launch.bench import table
from flagline.launch.bench.results import FLAGLINE, HALVES, Row, count_wrong, names, speedup

MIB = 1 << 20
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
        if rows := rows_of(here, "cpu"):
            yield "\nEager dist.all_reduce, 2 CPU ranks, float"
            yield from table.comparison(rows)[2:]
        yield ""
        yield from sorted(filter(None, map(_line, here)))
    yield from dict.fromkeys(note for record in records for note in _notes(record))


def _series(rows: list[Row]) -> dict[str, list[Row]]:
    series: dict[str, list[Row]] = {}
    for row in rows:
        label = {"bfloat16": "bf16", "float": "fp32"}[row["type"]]
        series.setdefault(f"{row['ranks']} x {label}", []).append(row)
    return series


def _grid(series: dict[str, list[Row]], cells: dict[str, list[str]]) -> list[list[str]]:
    """A line a size and a column a series; a series that was cut short ends in dashes."""
    sizes = [table.short_size(row["bytes"]) for row in max(series.values(), key=len)]
    lines = itertools.zip_longest(sizes, *cells.values(), fillvalue="-")
    return [["ranks x type", *series], *map(list, lines)]


def _time(row: Row, name: str) -> float:
    return max(row["results"][name][half]["time_us"] for half in HALVES)


def _sweep(rows: list[Row]) -> Iterator[str]:
    series = _series(rows)
    yield "\nFlagline's microseconds a call, and its speed-up over the fastest peer"
    yield "(each the worse of in place and out of place)"
    cells = {
        label: [f"{_time(row, FLAGLINE):.1f} {table.ratio_cell(speedup(row))}" for row in column]
        for label, column in series.items()
    }
    lines = _grid(series, cells)
    known = [list(filter(None, map(speedup, column))) for column in series.values()]
    for title, figure in (("minimum", min), ("geometric mean", statistics.geometric_mean)):
        lines.append([title, *(table.ratio_cell(figure(r) if r else None) for r in known)])
    yield from table.columns(lines)
    yield f"Over the fastest peer: {table.spread(map(speedup, rows))}"
    small = [speedup(row, over=["nccl"]) for row in rows if row["bytes"] <= 2 * MIB]
    if any(small):
        yield f"Over NCCL up to 2M: {table.spread(small)}"
    for ranks, group in itertools.groupby(rows, lambda row: row["ranks"]):
        found = list(group)
        if found[0]["results"][FLAGLINE]["in_place"]["blocks"] == 0:
            continue
        used = ", ".join(f"{name} {_blocks(found, name)}" for name in names(found))
        yield f"Blocks a rank, each on one SM, {ranks} ranks: {used}"


def _blocks(rows: list[Row], name: str) -> str:
    results = [row["results"][name] for row in rows if name in row["results"]]
    counts = [count for r in results if (count := r["in_place"]["blocks"]) is not None]
    return f"{min(counts)} to {max(counts)}" if counts else "unknown"


def _tiers(rows: list[Row]) -> Iterator[str]:
    series = _series(rows)
    yield "\nEach tier forced: microseconds a call, ll128/warpsync"
    cells = {
        label: [f"{_time(row, 'll128'):.1f}/{_time(row, 'warpsync'):.1f}" for row in column]
        for label, column in series.items()
    }
    lines = _grid(series, cells)
    crossings, margins = ["warpsync wins from"], ["least gain, 4M-32M"]
    for column in series.values():
        gains = [(row["bytes"], _time(row, "ll128") / _time(row, "warpsync")) for row in column]
        wins = [size for size, _ in itertools.takewhile(lambda g: g[1] > 1, reversed(gains))]
        crossings.append(table.short_size(min(wins)) if wins else "never")
        margins.append(table.ratio_cell(min((g for s, g in gains if s >= 4 * MIB), default=None)))
    yield from table.columns([*lines, crossings, margins])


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
    if "nccl" in record.get("contenders", {}):
        yield f"nccl, {ranks}: {record['contenders']['nccl'].split(';')[0]}"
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
