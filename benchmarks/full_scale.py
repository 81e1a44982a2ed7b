"""Fifty million rows from files through a whole pass of `fit_one_cycle`, and the same store with a cold page cache."""

from __future__ import annotations

import gc
import os
import shutil
import time
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from fastai.vision.all import Learner

from benchmarks.measure import mark, report, watch, workspace
from benchmarks.pipelines import our_loaders, tiny_model
from benchmarks.rows import write_csvs
from fastai_memsafe import PeriodicSaveCallback, RAMTrackerCallback, SharedFrame
from fastai_memsafe.core.system.heap import trim_heap

BS = 1024


def _trim() -> None:
    gc.collect()
    trim_heap()


def whole_pass(pattern: str, folder: str) -> None:
    mark("imported")
    torch.set_num_threads(1)
    rows = SharedFrame.from_files(pattern, cache=f"{folder}/cache")
    mark("converted")
    shutil.rmtree(Path(pattern).parent)  # The CSV files would crowd the store out of the page cache.
    learn = Learner(our_loaders(rows, 0.002, bs=BS, num_workers=4, path=folder), tiny_model())
    learn.fit_one_cycle(1, cbs=[RAMTrackerCallback(), PeriodicSaveCallback(every_minutes=2)])
    _trim()
    mark("trained", batches=len(learn.recorder.losses))
    learn.recorder.losses = learn.recorder.lrs = learn.recorder.hps = None
    _trim()
    mark("without records")


def _evict(store: str) -> None:
    with open(store, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def first_batch(store: str, cold: bool) -> None:
    if cold:
        _evict(store)
    mark("imported")
    next(iter(our_loaders(SharedFrame.open(store), 0.002, bs=BS, num_workers=4).train))
    mark("first batch")


def cold_reads(store: str) -> None:
    _evict(store)
    frame, me, rng = SharedFrame.open(store), psutil.Process(), np.random.default_rng(0)
    before = me.io_counters().read_bytes
    frame._block(rng.integers(0, len(frame), 5000))["drawing"]
    pages = (me.io_counters().read_bytes - before) / 5000 / 4096
    report("Read from disk for one random value", f"{pages:.1f} pages", "its offset and its text", pages <= 2.5)
    del frame
    _evict(store)
    batches = iter(our_loaders(SharedFrame.open(store), 0.002, bs=BS, num_workers=4).train)
    started = time.perf_counter()
    rows = sum(len(labels) for _, labels in islice(batches, 200))
    report("Random rows a second from a cold page cache, 4 workers", f"{rows / (time.perf_counter() - started):,.0f}")


def _measure_pass(n: int, folder: Path) -> float:
    marks, readings = watch(__name__, "whole_pass", write_csvs(folder / "csv", n), str(folder), every=0.5)
    peak: dict[str, Any] = {name: max(r[name] for r in readings) for name in ("extra", "page_tables", "mapped")}
    records = marks["trained"]["ram"] - marks["without records"]["ram"]
    convert, train = (
        marks[b]["time"] - marks[a]["time"] for a, b in (("imported", "converted"), ("converted", "trained"))
    )
    report(
        f"{n:,} rows: time",
        f"{convert:.0f} s to convert, {train:.0f} s to train {marks['trained']['batches']:,} batches",
    )
    report(f"{n:,} rows: peak extra RAM", f"{peak['extra']:.0f} MB, of which fastai's records {records:.0f} MB")
    report(
        f"{n:,} rows: apart from that",
        f"page tables {peak['page_tables']:.0f} MB, mapped files {peak['mapped']:,.0f} MB",
    )
    return peak["extra"] - records


def main(quick: bool = False) -> None:
    small, large = (100_000, 500_000) if quick else (1_000_000, 50_000_000)
    with workspace(small * 800 / 2**30) as folder:
        baseline = _measure_pass(small, folder)
    with workspace(large * 850 / 2**30) as folder:
        growth = _measure_pass(large, folder) - baseline
        report(f"Data path at {large:,} rows against {small:,}", f"{growth:+.0f} MB", "at most +50 MB", growth <= 50)
        store = str(max((folder / "cache").rglob("*"), key=lambda path: path.stat().st_size))
        for cold in (False, True):
            marks, _ = watch(__name__, "first_batch", store, cold)
            seconds = marks["first batch"]["time"] - marks["imported"]["time"]
            size, state = os.path.getsize(store) / 2**30, "cold" if cold else "warm"
            label = f"Opening the {size:.1f} GB store to its first batch, {state}"
            report(label, f"{seconds:.1f} s", "15 s", seconds <= 15)
        cold_reads(store)
