"""The measures of `speed` and `flat_ram`, today against the last release. `supervision` has the light transform."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable

import torch

from benchmarks.measure import ROOT, mark, released_root, report, watch, workspace
from benchmarks.pipelines import our_loaders, real_drawings
from benchmarks.rows import dataframe, linked_csvs
from fastai_memsafe import SafeRandomSplitter, safe_dataloaders
from fastai_memsafe.demo import doodle_block


def _least_cpu_seconds(work: Callable[[], object]) -> float:
    readings = []
    for _ in range(3):
        started = time.process_time()
        work()
        readings.append(time.process_time() - started)
    return min(readings)


def timings(n: int) -> None:
    torch.set_num_threads(1)
    df, drawings = dataframe(n), real_drawings()
    seconds = {f"DataFrame to DataLoaders, {n:,} rows": _least_cpu_seconds(lambda: our_loaders(df, num_workers=0))}
    if drawings is not None:
        dl = safe_dataloaders(doodle_block(SafeRandomSplitter(0.1, 0), 64), drawings, bs=256, num_workers=0).train
        seconds["An epoch of the real drawings"] = _least_cpu_seconds(lambda: deque(dl, maxlen=0))
    mark("done", seconds=seconds)


def main(quick: bool = False) -> None:
    n = 50_000 if quick else 1_000_000
    with released_root() as release, workspace(1) as folder:
        before, today = (watch(__name__, "timings", n, every=1, root=root)[0]["done"] for root in (release, ROOT))
        for name, seconds in today["seconds"].items():
            released = before["seconds"][name]
            result = f"{seconds:.2f} s of CPU, {seconds / released:.2f}x the release's"
            report(name, result, "at most 1.1x", seconds <= 1.1 * released)
        pattern, peaks = linked_csvs(folder, n), []
        for root in (release, ROOT):
            _, readings = watch("benchmarks.flat_ram", "from_files", pattern, False, root=root)
            peaks.append(max(reading["extra"] for reading in readings))
        result = f"{peaks[1]:.0f} MB; the release {peaks[0]:.0f} MB"
        report(f"Peak extra RAM, {n:,} rows from files, 4 workers", result, "at most +10 MB", peaks[1] <= peaks[0] + 10)
