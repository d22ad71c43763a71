"""benchmarks/collectives.py, on CPU ranks. No test asserts a speed."""

import importlib.util
import json
import re
import subprocess
import sys

from harness import ROOT

BENCHMARK = ROOT / "benchmarks" / "collectives.py"
WITHOUT_A_GPU = f"""
import sys
sys.path.insert(0, {str(BENCHMARK.parent)!r})
import collectives
collectives.NEED_A_GPU.clear()
sys.exit(collectives.main())
"""


def test_the_benchmark_script_goes_on_after_a_part_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("FLAGLINE_SHOTS", "seven")
    flags = ["--device", "cpu", "--ranks", "2", "--parts", "host,sweep"]
    done = subprocess.run(
        [sys.executable, BENCHMARK, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1
    assert "2 cpu ranks: sweep\n" in done.stdout
    assert "FAILED: host, 2 ranks" in done.stdout
    records = json.loads((tmp_path / "collectives.json").read_text())["records"]
    assert [(r["part"], r["finished"]) for r in records] == [("host", False), ("sweep", False)]


def test_the_benchmark_script_reports_every_part(tmp_path):
    flags = ["--device", "cpu", "--ranks", "2", "-e", "4K"]
    done = subprocess.run(
        [sys.executable, BENCHMARK, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    records = json.loads((tmp_path / "collectives.json").read_text())["records"]
    parts = {record["part"]: record for record in records}
    assert " ".join(parts) == "memory tiers cold host sweep others warm cpu mpi"
    assert [(row["type"], row["bytes"]) for row in parts["sweep"]["rows"]] == [
        (name, size) for name in ("bfloat16", "float") for size in (1024, 2048, 4096)
    ]
    assert list(parts["cpu"]["rows"][0]["results"]) == ["flagline", "gloo"]
    assert "Not run: tiers, because it needs a GPU" in done.stdout
    assert len({(row["collective"], row["bytes"]) for row in parts["others"]["rows"]}) == 4 * 3
    assert re.search(r"all_to_all: minimum \S+, geometric mean \S+ over 3 points", done.stdout)
    if importlib.util.find_spec("mpi4py"):
        assert [list(row["results"]) for row in parts["mpi"]["rows"]] == 3 * [
            ["flagline", "mpi4py"]
        ]
        assert re.search(r"^mpi4py, 2 ranks: (MPICH|Open MPI) \d", done.stdout, re.MULTILINE)
    else:
        assert "Not run: mpi, because mpi4py is not installed" in done.stdout

    def show(name):
        line = [sys.executable, BENCHMARK, "--show", name]
        return subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)

    shown = show("collectives.json")
    assert shown.returncode == 0
    assert "geometric mean" in shown.stdout
    assert shown.stdout in done.stdout
    (tmp_path / "other.json").write_text('{"rows": []}')
    refused = show("other.json")
    assert refused.returncode == 2
    assert "other.json is not a file that this script wrote" in refused.stderr


def test_the_parts_that_force_tiers_run_and_have_tables(tmp_path):
    flags = ["--device=cpu", "--ranks=2", "-e", "64K", "--parts=tiers,other-tiers"]
    line = [sys.executable, "-c", WITHOUT_A_GPU, *flags]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stdout.splitlines()]
    times = [[cell.count("/") + 1 for cell in cells[1:]] for cells in lines if cells[:1] == ["64K"]]
    assert times == [[2, 2], [3, 3, 6, 3]]
    assert "warpsync wins from" in done.stdout


def test_the_windows_part_has_a_table_for_each_kind_of_tensor(tmp_path):
    flags = ["--device=cpu", "--ranks=2", "-e", "2K", "--parts=windows", "--plot=plot.svg"]
    done = subprocess.run(
        [sys.executable, BENCHMARK, *flags], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (record,) = json.loads((tmp_path / "collectives.json").read_text())["records"]
    panels = re.findall(r"(\w+), 2 ranks, bfloat16", (tmp_path / "plot.svg").read_text())
    assert panels == ["all_reduce"]
    forms = {"all_reduce": "in_place"}
    forms |= dict.fromkeys(["all_gather", "reduce_scatter"], "out_of_place")
    assert [row["collective"] for row in record["rows"]] == [name for name in forms for _ in "12"]
    times = {"flagline": [], "gloo": [], "flagline-peer": []}
    for row in record["rows"]:
        for name, found in times.items():
            timing = row["results"][name][forms[row["collective"]]]
            assert timing["wrong"] == 0
            found.append(timing["time_us"])
    ratios = [
        [theirs / ours for ours, theirs in zip(times[name], times["gloo"], strict=True)]
        for name in ("flagline", "flagline-peer")
    ]
    assert [line.split()[1:] for line in done.stdout.splitlines() if line.startswith("  min")] == [
        [f"{min(each[first : first + 2]):.2f}x" for first in (0, 2, 4)] for each in ratios
    ]
