"""Fifty million rows from files through a whole pass of `fit_one_cycle`, and the same store with a cold page cache.

Every row is converted, and every row is read and trained on. The transform and the model do as little as they can,
since they would take most of the time, and add nothing to the RAM.

What differs between machines is made as bad as it can be: the pass starts with a cold page cache, and a full garbage
collection falls on its first batch.
"""

from __future__ import annotations

import gc
import os
import shutil
import time
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from fastai.vision.all import Callback, CategoryBlock, ColReader, DataBlock, Learner, TransformBlock

from benchmarks.storage.stores import evict
from benchmarks.support.measure import mark, report, watch, workspace
from benchmarks.support.pipelines import our_loaders
from benchmarks.support.rows import linked_csvs
from fastai_memsafe import PeriodicSaveCallback, RAMTrackerCallback, SafeRandomSplitter, SharedFrame, safe_dataloaders
from fastai_memsafe.core.system.heap import trim_heap

BS = 4096
WORKERS = 4


def _trim() -> None:
    gc.collect()
    trim_heap()


def _length(strokes: str) -> int:
    return len(strokes)


class _Scale(torch.nn.Linear):
    def forward(self, lengths: torch.Tensor) -> torch.Tensor:
        return super().forward(lengths[:, None] / 1000)[:, 0]


def _squared_error(guesses: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return (guesses - labels.as_subclass(torch.Tensor)).square().mean()


class _EarlyCollection(Callback):
    def after_batch(self) -> None:
        if self.training and self.iter == 0:
            gc.collect()


def _store_in(folder: str | Path) -> str:
    return str(max(Path(folder, "cache").rglob("*"), key=lambda path: path.stat().st_size))


def whole_pass(pattern: str, folder: str) -> None:
    mark("imported")
    torch.set_num_threads(1)
    rows = SharedFrame.from_files(pattern, cache=f"{folder}/cache")
    mark("converted")
    shutil.rmtree(Path(pattern).parent)  # The CSV files would crowd the store out of the page cache.
    dblock = DataBlock(
        (TransformBlock(_length), CategoryBlock),
        getters=[ColReader("drawing"), ColReader("word")],
        splitter=SafeRandomSplitter(0.002, seed=0),
    )
    dls = safe_dataloaders(dblock, rows, bs=BS, num_workers=WORKERS, path=folder)
    learn = Learner(dls, _Scale(1, 1), loss_func=_squared_error)
    evict(_store_in(folder))
    learn.fit_one_cycle(1, cbs=[_EarlyCollection(), RAMTrackerCallback(), PeriodicSaveCallback(every_minutes=1)])
    _trim()
    mark("trained", batches=len(learn.recorder.losses))
    learn.recorder.losses = learn.recorder.lrs = learn.recorder.hps = None
    _trim()
    mark("without records")


def _reopen(store: str, state: str) -> None:
    """With the light transform, as in the other benchmarks."""
    started = time.perf_counter()
    batches = iter(our_loaders(SharedFrame.open(store), 0.002, bs=1024, num_workers=WORKERS).train)
    next(batches)
    seconds = time.perf_counter() - started
    label = f"Opening the {os.path.getsize(store) / 2**30:.1f} GB store to its first batch, {state}"
    report(label, f"{seconds:.1f} s", "15 s", seconds <= 15)
    started = time.perf_counter()
    rows = sum(len(labels) for _, labels in islice(batches, 200))
    report(f"Random rows a second after that, {WORKERS} workers", f"{rows / (time.perf_counter() - started):,.0f}")


def _read_one_value(store: str) -> None:
    evict(store)
    sample, me = SharedFrame.open(store).sample(2000, random_state=0), psutil.Process()
    before = me.io_counters().read_bytes
    sample["drawing"]
    pages = (me.io_counters().read_bytes - before) / len(sample) / 4096
    report("Read from disk for one random value", f"{pages:.1f} pages: its offset, its text and their checksums")


class Peaks(NamedTuple):
    ram: float  # Less fastai's per-batch records
    page_tables: float


def _measure_pass(n: int, folder: Path) -> Peaks:
    marks, readings = watch(__name__, "whole_pass", linked_csvs(folder / "csv", n), str(folder), every=0.1)
    peak: dict[str, Any] = {name: max(r[name] for r in readings) for name in ("extra", "page_tables", "mapped")}
    page_tables = peak["page_tables"] - marks["imported"]["page_tables"]
    records = marks["trained"]["ram"] - marks["without records"]["ram"]
    convert = marks["converted"]["time"] - marks["imported"]["time"]
    train = marks["trained"]["time"] - marks["converted"]["time"]
    batches = marks["trained"]["batches"]
    report(f"{n:,} rows: time", f"{convert:.0f} s to convert, {train:.0f} s to train {batches:,} batches")
    report(
        f"{n:,} rows: peak extra RAM plus page tables",
        f"{peak['extra'] + page_tables:.0f} MB, of which page tables {page_tables:.0f} MB "
        f"and fastai's records {records:.0f} MB",
        "150 MB",
        peak["extra"] + page_tables <= 150,
    )
    report(f"{n:,} rows: mapped files, which can be reclaimed", f"{peak['mapped']:,.0f} MB")
    return Peaks(peak["extra"] - records, page_tables)


def main(quick: bool = False, large: int = 50_000_000) -> None:
    small, large = (100_000, 500_000) if quick else (1_000_000, large)
    with workspace(small * 800 / 2**30) as folder:
        baseline = _measure_pass(small, folder)
    with workspace(large * 600 / 2**30) as folder:
        peaks = _measure_pass(large, folder)
        growth, of_tables = sum(peaks) - sum(baseline), peaks.page_tables - baseline.page_tables
        report(
            f"Data path plus page tables at {large:,} rows against {small:,}",
            f"{growth:+.0f} MB, of which page tables {of_tables:+.0f} MB",
            "at most +50 MB",
            growth <= 50,
        )
        store = _store_in(folder)
        torch.set_num_threads(1)
        _reopen(store, "warm")
        evict(store)
        _reopen(store, "cold")
        _read_one_value(store)
