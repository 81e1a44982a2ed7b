"""Does a fit with leaking workers finish under a tight limit, and what does a step of `RAMMonitor` cost?"""

from __future__ import annotations

import hashlib
import os
import time
import warnings

import torch
from fastai.torch_core import set_seed

from benchmarks.support import planted
from benchmarks.support.measure import mark, report, watch, workspace
from benchmarks.support.planted import KB, Rows, Run
from fastai_memsafe import RAMMonitor, RAMTrackerCallback
from fastai_memsafe.core.system.arguments import MB

ROOM_MB = 300


def _train(run: Run, folder: str, limit: int | None) -> tuple[str, RAMTrackerCallback]:
    set_seed(0)
    learn, ram = run.learner(folder), RAMTrackerCallback(limit)
    with learn.no_bar(), learn.no_logging():
        learn.fit(run.epochs, cbs=ram)
    weights = b"".join(weight.detach().numpy().tobytes() for weight in learn.model.parameters())
    return hashlib.sha256(weights).hexdigest(), ram


def leaking_fits(folder: str, rows: int) -> None:
    """Runs in a new interpreter, which `watch` reads from outside."""
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    _train(Run(Rows(64), "safe"), folder, None)  # Finishes the imports
    mark("start")
    with RAMMonitor() as baseline:
        limit = int((baseline.peak_mb + ROOM_MB) * MB)
    for bs in (16, 64):
        sound, _ = _train(Run(Rows(rows), "safe", bs=bs, epochs=2), folder, None)
        started = time.time()
        weights, ram = _train(planted.worker_leak(KB, rows, loader="safe", bs=bs, epochs=2), folder, limit)
        guard = " ".join(
            line.strip() for line in str(ram.report()).splitlines() if "guard " in line and "leak" not in line
        )
        facts = {"is_same": weights == sound, "guard": guard, "limit": limit / MB, "peak": ram.peak_mb}
        mark(f"batches of {bs}", started=started, **facts)


def step_cost(steps: int) -> None:
    with RAMMonitor(stop_at=0.95) as ram:
        started = time.process_time()
        for _ in range(steps):
            ram.step()
        micros = (time.process_time() - started) / steps * 1e6
    report("CPU time of `RAMMonitor.step`, samples included", f"{micros:.1f} µs", "under 20 µs", micros < 20)


def main(quick: bool = False) -> None:
    rows = 640 if quick else 1600
    with workspace(0.1) as folder:
        marks, readings = watch("benchmarks.memory.healing", "leaking_fits", os.fspath(folder), rows, every=0.01)
    for name, fit in list(marks.items())[1:]:
        during = [r["ram"] + r["page_tables"] for r in readings if fit["started"] <= r["time"] <= fit["time"]]
        # A worker lives for a few batches, so readings from outside can miss a peak that the tracker saw.
        peak = max([*during, fit["peak"]]) - (fit["limit"] - ROOM_MB)
        result = (
            f"finished, {peak:.0f} MB above the baseline at most, with {'the same' if fit['is_same'] else 'OTHER'} "
        )
        result += f"weights. {fit['guard']}"
        measure = f"Workers leak 1 MB an item, 2 epochs of {rows:,} in {name}"
        report(measure, result, f"under {ROOM_MB} MB", fit["is_same"] and peak < ROOM_MB)
    step_cost(100_000 if quick else 1_000_000)


if __name__ == "__main__":
    main()
