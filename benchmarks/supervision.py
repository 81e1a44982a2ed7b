"""What supervision costs: the light transform today, against the last release."""

from __future__ import annotations

import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from benchmarks.measure import ROOT, median_ratio, released_root, report
from benchmarks.pipelines import our_loaders
from benchmarks.rows import dataframe

WORKER_COUNTS = (0, 2)


def _cpu_seconds() -> float:
    times = psutil.Process().cpu_times()
    return time.process_time() + times.children_user + times.children_system


def serve(rows: int) -> None:
    """For each worker count that is typed in, run an epoch and print its CPU time, the workers' included."""
    torch.set_num_threads(1)
    frame = dataframe(rows)
    loaders = {workers: our_loaders(frame, num_workers=workers).train for workers in WORKER_COUNTS}
    for line in sys.stdin:
        started = _cpu_seconds()
        deque(loaders[int(line)], maxlen=0)
        print(_cpu_seconds() - started, flush=True)


@contextmanager
def _server(root: Path, rows: int) -> Iterator[subprocess.Popen[str]]:
    command = [sys.executable, "-W", "ignore", "-c", f"from benchmarks.supervision import serve; serve({rows})"]
    with subprocess.Popen(command, cwd=root, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield process


def _epoch(server: subprocess.Popen[str], workers: int) -> float:
    assert server.stdin and server.stdout
    print(workers, file=server.stdin, flush=True)
    return float(server.stdout.readline())


def main(quick: bool = False) -> None:
    rows, rounds = (10_000, 1) if quick else (60_000, 5)
    with released_root() as release, _server(release, rows) as before, _server(ROOT, rows) as today:
        for workers in WORKER_COUNTS:
            pairs = [(_epoch(today, workers), _epoch(before, workers)) for _ in range(rounds + 1)][1:]
            ratio = median_ratio([ours for ours, _ in pairs], [released for _, released in pairs])
            title = f"CPU time of the light transform, {workers} workers"
            report(title, f"{ratio:.2f}x the release's", "at most 1.05x", ratio <= 1.05)
