"""Shuffled reads from a warm store, their page tables, and rows of a wide table."""

from __future__ import annotations

import gc
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

from benchmarks.support.measure import mark, report, watch, workspace
from benchmarks.support.pipelines import our_loaders
from benchmarks.support.rows import dataframe
from fastai_memsafe import SharedFrame

BS = 256
PIXELS = 32_332


def evict(path: str) -> None:
    """Drop one file from the page cache. Pages that are still mapped would stay."""
    gc.collect()
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _train_loader(path: str) -> Any:
    return our_loaders(SharedFrame.open(path), bs=BS, num_workers=0, seed=0).train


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


def _measure_warm(name: str, path: str) -> None:
    first, warm = _warm_rates(path)
    gc.collect()
    mark(f"{name}, closed")
    frame = SharedFrame.open(path)
    rng = np.random.default_rng(0)
    for positions in rng.integers(0, len(frame), (100, BS)).tolist():
        deque(((row.drawing, row.word) for row in frame.__getitems__(positions)), maxlen=0)
    mark(name, first=first, warm=warm)


def _wide_seconds(n_pixels: int) -> dict[str, float]:
    """For a row of pixels to become an array of its own, from a table with a text label first."""
    pixels = [f"pixel {i}" for i in range(n_pixels)]
    numbers = pd.DataFrame(np.random.default_rng(0).integers(0, 256, (500, n_pixels), np.uint8), columns=pixels)
    labelled = pd.concat([pd.DataFrame({"label": ["a"] * len(numbers)}), numbers], axis=1)
    frame = SharedFrame(labelled)
    ways = {
        "whole": (numbers, frame[pixels], lambda row: np.array(row.values)),
        "by position": (labelled, frame, lambda row: np.array(row.iloc[1:].values, np.uint8)),
        "by label": (labelled, frame, lambda row: np.array(row[pixels].values, np.uint8)),
    }
    seconds = {}
    for way, (df, shared, read) in ways.items():
        for name, rows in (("pandas", df), ("ours", shared)):
            times = [_cpu_seconds(lambda: read(rows.iloc[i])) for i in range(7, len(df), 20)]  # noqa: B023
            seconds[f"{way}, {name}"] = statistics.median(times)
        assert np.array_equal(read(df.iloc[3]), read(shared.iloc[3]))
    return seconds


def as_if_large() -> AbstractContextManager[int]:
    """Read the store as one over 4 GB is read. A smaller one would soon be all in the page cache."""
    return patch("fastai_memsafe.core.storage.pages.LARGE_STORE", 0)


def measure(folder: str, n: int, n_pixels: int) -> None:
    torch.set_num_threads(1)
    mark("imported")
    path = f"{folder}/rows.frame"
    SharedFrame(dataframe(n)[["drawing", "word"]]).save(path)
    with as_if_large():
        _measure_warm("large store", path)
    _measure_warm("store", path)
    mark("wide", **_wide_seconds(n_pixels))


def _page_tables(marks: dict[str, Any], name: str) -> str:
    return f"{marks[name]['page_tables'] - marks[f'{name}, closed']['page_tables']:.2f} MB"


def _medians(runs: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """The marks, with each figure's median over the runs."""
    return {
        name: {key: statistics.median_low(run[name][key] for run in runs) for key in marked.keys() - {"private"}}
        for name, marked in runs[0].items()
    }


def main(quick: bool = False) -> None:
    n, n_pixels = (100_000, 2000) if quick else (1_000_000, PIXELS)
    with workspace(n * 1200 / 2**30) as folder:
        runs = [watch(__name__, "measure", str(folder), n, n_pixels, every=5)[0] for _ in range(1 if quick else 3)]
    marks = _medians(runs)
    for key, when in (("first", "first epoch after opening, which verifies"), ("warm", "later epochs")):
        mapped, large = marks["store"][key], marks["large store"][key]
        report(f"{n:,} rows: warm, {when}", f"{mapped:,.0f} rows a CPU second")
        ratio = large / mapped
        report("The same, read as a store over 4 GB is", f"{ratio:.2f}x that speed", "0.8x", ratio >= 0.8)
    report(
        "Page tables for that store, in each process",
        f"{_page_tables(marks, 'large store')} read so, {_page_tables(marks, 'store')} when mapped",
    )
    for way in ("whole", "by position", "by label"):
        seconds, in_pandas = marks["wide"][f"{way}, ours"], marks["wide"][f"{way}, pandas"]
        result = f"{seconds * 1000:.2f} ms, {seconds / in_pandas:.2f}x pandas' time"
        report(f"A row of {n_pixels:,} numbers, {way}", result, "at most 2x", seconds <= 2 * in_pandas)
