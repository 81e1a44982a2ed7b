"""What every benchmark measures with: scratch space, RAM read independently of the package, and paired timings."""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from fastai_memsafe.core.system.files import scratch_folder

ROOT = Path(__file__).resolve().parents[2]


@contextmanager
def workspace(gigabytes: float) -> Iterator[Path]:
    """A folder on a disk with `gigabytes` free, removed afterwards."""
    parent = scratch_folder()
    free = shutil.disk_usage(parent).free / 2**30
    if free < gigabytes + 1:
        raise SystemExit(f"This benchmark needs {gigabytes:.0f} GB and {parent} has {free:.0f} GB free. Set TMPDIR.")
    with tempfile.TemporaryDirectory(dir=parent, prefix="memsafe-benchmark-") as folder:
        yield Path(folder)


def proc_mb(pid: int, file: str = "smaps_rollup") -> dict[str, float]:
    """The sizes in one of a process's /proc files, or nothing if it has ended."""
    with suppress(OSError):
        lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
        return {line.split(":")[0]: int(line.split()[1]) / 1024 for line in lines if line.endswith(" kB")}
    return {}


def tree_memory(pid: int) -> dict[str, Any]:
    """RAM (Pss_Anon + Pss_Shmem), mapped files and page tables of a process tree, and each child's private memory."""
    for _ in range(5):
        children = [child.pid for child in psutil.Process(pid).children(recursive=True)]
        readings = [proc_mb(member) for member in [pid, *children]]
        # A fork or an exit between two readings moves shared pages from one process to another, and skews the sum.
        still = [child.pid for child in psutil.Process(pid).children(recursive=True)]
        if still == children and all("VmRSS" in proc_mb(child, "status") for child in children):
            break
    return {
        "ram": sum(r.get("Pss_Anon", 0) + r.get("Pss_Shmem", 0) for r in readings),
        "mapped": sum(r.get("Pss_File", 0) for r in readings),
        "page_tables": sum(proc_mb(member, "status").get("VmPTE", 0) for member in [pid, *children]),
        "private": {child: r["Private_Dirty"] for child, r in zip(children, readings[1:], strict=True) if r},
    }


def mark(name: str, **facts: Any) -> None:
    """In a process run by `watch`: note a moment. The first mark, made after the imports, is the baseline."""
    reading = tree_memory(psutil.Process().pid)
    print("\nMARK " + json.dumps({"name": name, "time": time.time(), **reading, **facts}), flush=True)


def watch(module: str, function: str, *args: Any, every: float = 0.1) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Run `module.function(*args)` in a new interpreter. Gives its marks by name, and readings taken from outside.

    Both have `extra`, the RAM above the first mark. Readings cover the time from the first mark to the last.
    """
    code = f"import {module} as m; m.{function}(*{args!r})"
    readings = []
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen([sys.executable, "-W", "ignore", "-c", code], cwd=ROOT, stdout=output)
        try:
            while process.poll() is None:
                started = time.time()
                with suppress(psutil.Error):
                    readings.append({"time": started, **tree_memory(process.pid)})
                time.sleep(max(every, 10 * (time.time() - started)))
        finally:
            process.kill()
        if process.returncode:
            raise RuntimeError(f"{module}.{function} ended with exit code {process.returncode}")
        output.seek(0)
        marks = [json.loads(line[5:]) for line in output if line.startswith("MARK ")]
    readings = [r for r in readings if marks[0]["time"] <= r["time"] <= marks[-1]["time"]]
    for reading in marks + readings:
        reading["extra"] = reading["ram"] - marks[0]["ram"]
    return {m["name"]: m for m in marks}, readings


def interleaved(contestants: dict[str, Callable[[], Any]], rounds: int = 5) -> dict[str, list[float]]:
    """The seconds each contestant took in each round. They take turns, after one round to warm up."""
    seconds: dict[str, list[float]] = {name: [] for name in contestants}
    for _ in range(rounds + 1):
        for name, run in contestants.items():
            started = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - started)
    return {name: times[1:] for name, times in seconds.items()}


def median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(numerators, denominators, strict=True))


def report(measure: str, result: str, target: str = "", met: bool | None = None) -> None:
    verdict = "" if met is None else "met" if met else "MISSED"
    print(f"| {measure} | {result} | {target} | {verdict} |", flush=True)


def report_batches(measure: str, ours: Iterable[Any], peer: Iterable[Any], peer_name: str, at_most: float) -> None:
    """The CPU time of a batch in whole passes over two loaders without workers, which take turns."""

    def microseconds(loader: Iterable[Any]) -> float:
        started = time.process_time()
        count = sum(1 for _ in loader)
        return (time.process_time() - started) / count * 1e6

    own, theirs = zip(*[(microseconds(ours), microseconds(peer)) for _ in range(10)][1:], strict=True)
    ratio = median_ratio(list(own), list(theirs))
    result = (
        f"{statistics.median(own):,.0f} µs of CPU; {ratio:.2f} of {peer_name} ({statistics.median(theirs):,.0f} µs)"
    )
    report(measure, result, f"at most {at_most:g}", ratio <= at_most)
