"""Shuffled reads from a cold and a warm store, their page tables, and rows of a wide table, against the release."""

from __future__ import annotations

import gc
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil
import torch

from benchmarks.support.measure import ROOT, mark, released_root, report, watch, workspace
from benchmarks.support.pipelines import our_loaders
from benchmarks.support.rows import dataframe
from fastai_memsafe import SharedFrame

BS = 256
COLD_BATCHES = 40  # So few that, as in a store larger than RAM, hardly a page of text is met twice
PIXELS = 32_332


def evict(path: str) -> None:
    """Drop one file from the page cache. Pages that are still mapped would stay."""
    gc.collect()
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _train_loader(path: str, seed: int = 0, workers: int = 0) -> Any:
    return our_loaders(SharedFrame.open(path), bs=BS, num_workers=workers, seed=seed).train


def _cold_round(path: str, seed: int) -> tuple[float, float, list[int]]:
    """Rows a second, pages read for a row, and the labels served."""
    evict(path)
    batches, me = iter(_train_loader(path, seed)), psutil.Process()
    next(batches)
    started, read = time.perf_counter(), me.io_counters().read_bytes
    labels = torch.cat([y for _, y in islice(batches, COLD_BATCHES)]).tolist()
    seconds = time.perf_counter() - started
    return len(labels) / seconds, (me.io_counters().read_bytes - read) / 4096 / len(labels), labels


def _cpu_seconds(run: Callable[[], Any]) -> float:
    started = time.process_time()
    run()
    return time.process_time() - started


def _warm_rates(path: str) -> tuple[float, float]:
    """Rows a CPU second: in the first epoch after opening, and at best in a stretch of the second."""
    dl = _train_loader(path)
    first = len(dl) * BS / _cpu_seconds(lambda: deque(dl, maxlen=0))
    batches, count = iter(dl), len(dl) // 25
    return first, count * BS / min(_cpu_seconds(lambda: deque(islice(batches, count), maxlen=0)) for _ in range(12))


def _measure_cold(path: str) -> None:
    rates, pages, labels = zip(*(_cold_round(path, seed) for seed in range(3)), strict=True)
    mark("cold", rate=statistics.median(rates), pages=statistics.median(pages), order=hash(tuple(labels[0])))
    with open(path, "rb") as file:
        while file.read(2**22):
            pass


def _measure_warm(name: str, path: str) -> None:
    first, warm = _warm_rates(path)
    gc.collect()
    mark(f"{name}, closed")
    frame = SharedFrame.open(path)
    rng = np.random.default_rng(0)
    for positions in rng.integers(0, len(frame), (100, BS)).tolist():
        deque(((row.drawing, row.word) for row in frame.__getitems__(positions)), maxlen=0)
    mark(name, first=first, warm=warm)


def _wide_seconds(is_release: bool, n_pixels: int) -> dict[str, float]:
    """For a row of pixels to become an array of its own, from a table with a text label first."""
    pixels = [f"pixel {i}" for i in range(n_pixels)]
    numbers = pd.DataFrame(np.random.default_rng(0).integers(0, 256, (500, n_pixels), np.uint8), columns=pixels)
    labelled = pd.concat([pd.DataFrame({"label": ["a"] * len(numbers)}), numbers], axis=1)
    frame = SharedFrame(numbers if is_release else labelled)  # The release takes long even to pick the columns.
    ways = {
        "whole": (numbers, frame if is_release else frame[pixels], lambda row: np.array(row.values)),
        "by position": (labelled, frame, lambda row: np.array(row.iloc[1:].values, np.uint8)),
        "by label": (labelled, frame, lambda row: np.array(row[pixels].values, np.uint8)),
    }
    seconds = {}
    for way, (df, shared, read) in list(ways.items())[: 1 if is_release else None]:
        for name, rows in (("pandas", df), ("ours", shared)):
            positions = [7] if is_release else range(7, len(df), 20)
            times = [_cpu_seconds(lambda: read(rows.iloc[i])) for i in positions]  # noqa: B023
            seconds[f"{way}, {name}"] = statistics.median(times)
        if not is_release:
            assert np.array_equal(read(df.iloc[3]), read(shared.iloc[3]))
    return seconds


def _as_if_large() -> AbstractContextManager[int]:
    """Read the store as one over 4 GB is read. A smaller one would soon be all in the page cache."""
    return patch("fastai_memsafe.core.storage.pages.LARGE_STORE", 0)


def measure(folder: str, n: int, n_pixels: int, is_release: bool) -> None:
    torch.set_num_threads(1)
    mark("imported")
    path = f"{folder}/{'release' if is_release else 'ours'}.frame"
    SharedFrame(dataframe(n)[["drawing", "word"]]).save(path)
    with nullcontext() if is_release else _as_if_large():
        _measure_cold(path)
        _measure_warm("large store", path)
    if not is_release:
        _measure_warm("store", path)
    mark("wide", **_wide_seconds(is_release, n_pixels))


def _report_cold(ours: dict[str, Any], release: dict[str, Any]) -> None:
    ratio = ours["rate"] / release["rate"]
    is_same = ours["order"] == release["order"]
    report(
        "Read as a store over 4 GB is: cold, shuffled, no workers",
        f"{ours['rate']:,.0f} rows a second at {ours['pages']:.1f} pages a row, {ratio:.1f}x the release's "
        f"{release['rate']:,.0f} at {release['pages']:.1f}; {'the same' if is_same else 'ANOTHER'} order",
        "3x",
        ratio >= 3 and is_same,
    )


def _report_warm(label: str, ours: dict[str, Any], release: dict[str, Any], least_warm: float) -> None:
    for key, when in (("first", "first epoch after opening, which verifies"), ("warm", "later epochs")):
        ratio = ours[key] / release[key]
        result = f"{ours[key]:,.0f} rows a CPU second, {ratio:.2f}x the release"
        report(f"{label}: warm, {when}", result, f"{least_warm}x", ratio >= least_warm)


def _page_tables(marks: dict[str, Any], name: str) -> str:
    return f"{marks[name]['page_tables'] - marks[f'{name}, closed']['page_tables']:.2f} MB"


def _medians(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The marks of one side, with each figure's median over its runs."""
    return {
        name: {key: statistics.median_low(run[name][key] for run in runs) for key in marked.keys() - {"private"}}
        for name, marked in runs[0].items()
    }


def main(quick: bool = False) -> None:
    n, n_pixels = (100_000, 2000) if quick else (1_000_000, PIXELS)
    with workspace(n * 1200 / 2**30) as folder, released_root() as released:

        def marks_of(root: Path) -> dict[str, Any]:
            return watch(__name__, "measure", str(folder), n, n_pixels, root != ROOT, every=5, root=root)[0]

        rounds = [(marks_of(released), marks_of(ROOT)) for _ in range(1 if quick else 3)]
    release, ours = (_medians(runs) for runs in zip(*rounds, strict=True))
    _report_warm(f"{n:,} rows", ours["store"], release["large store"], 0.95)
    _report_cold(ours["cold"], release["cold"])
    _report_warm("Read as a store over 4 GB is", ours["large store"], release["large store"], 0.8)
    report(
        "Page tables for that store, in each process",
        f"{_page_tables(ours, 'large store')} read so, {_page_tables(release, 'large store')} in the release",
    )
    for way in ("whole", "by position", "by label"):
        seconds, in_pandas = ours["wide"][f"{way}, ours"], ours["wide"][f"{way}, pandas"]
        result = f"{seconds * 1000:.2f} ms, {seconds / in_pandas:.2f}x pandas' time"
        if way == "whole":
            result += f"; {release['wide']['whole, ours'] * 1000:,.0f} ms in the release"
        report(f"A row of {n_pixels:,} numbers, {way}", result, "at most 2x", seconds <= 2 * in_pandas)
