"""The RAM and time of a frame's operations on ten million rows, and of loaders over an array on a disk."""

from __future__ import annotations

import time
from pathlib import Path

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.support.measure import mark, report, watch, workspace
from benchmarks.support.rows import CLASSES, class_table
from fastai_memsafe import SharedFrame

COLUMNS = ["drawing", "key_id", "word"]


def _rows(n: int) -> SharedFrame:
    tables = (class_table(number, n // CLASSES).select(COLUMNS) for number in range(CLASSES))
    batches = (batch for table in tables for batch in table.to_batches())
    return SharedFrame(pa.RecordBatchReader.from_batches(class_table(0, 1).select(COLUMNS).schema, batches))


def _fold(df: pd.DataFrame) -> pd.Series:
    return (df.key_id + df.drawing.str.len()) % 5


def run(n: int, folder: str) -> None:
    mark("imported")
    rows = _rows(n)
    mark("A frame from an Arrow stream", cpu=time.process_time())
    folds = rows.assign_by_block(fold=_fold)
    mark("`assign_by_block` of a computed column", cpu=time.process_time())
    rows.sample(frac=0.2, random_state=0).assign_by_block(fold=_fold)
    mark("The same on a random fifth", cpu=time.process_time())
    labels = folds.drop(columns="drawing")
    assert len(SharedFrame.concat([labels, labels])) == 2 * len(rows)
    mark("`concat` of its three short columns, twice", cpu=time.process_time())
    assert len(folds.dropna()) == len(rows)
    mark("`dropna`", cpu=time.process_time())
    labels.to_parquet(f"{folder}/labels.parquet")
    mark("`to_parquet` of the three short columns", cpu=time.process_time())
    last = rows.iloc[-1000:].to_pandas()
    assert folds.iloc[-1000:]["fold"].equals(_fold(last))


def _write_pixels(n: int, folder: Path) -> None:
    pixels = np.lib.format.open_memmap(folder / "pixels.npy", "w+", np.uint8, (n, 64))
    pixels[:] = np.arange(64)
    pixels.flush()
    with h5py.File(folder / "pixels.h5", "w") as file:
        file["pixels"] = pixels


def run_arrays(n: int, folder: str) -> None:
    from fastai.data.block import DataBlock

    from fastai_memsafe import safe_dataloaders

    mark("imported")
    sources = {
        "a range": range(n),
        "a mapped .npy file": np.load(f"{folder}/pixels.npy", mmap_mode="r"),
        "an HDF5 dataset": h5py.File(f"{folder}/pixels.h5")["pixels"],
    }
    block = DataBlock(get_x=lambda item: np.asarray(item), get_y=lambda item: 1.0)
    for name, source in sources.items():
        dls = safe_dataloaders(block, source, bs=256, epoch_size=51_200, num_workers=0)
        assert sum(len(x) for x, _ in dls.train) == 51_200
        mark(f"Loaders over {name}, and 200 batches", cpu=time.process_time())


def _report_steps(function: str, n: int, folder: Path) -> None:
    marks, readings = watch(__name__, function, n, str(folder), every=0.02)
    before, *steps = marks.values()
    for step in steps:
        peak = max(r["extra"] for r in [*readings, step] if before["time"] <= r["time"] <= step["time"])
        result = f"{peak:.0f} MB of extra RAM"
        if "cpu" in before:
            result += f", {step['cpu'] - before['cpu']:.1f} s of CPU"
        report(f"{n:,} rows: {step['name']}", result, "at most 100 MB", peak <= 100)
        before = step


def main(quick: bool = False) -> None:
    n = 200_000 if quick else 10_000_000
    with workspace(n * 500 / 2**30) as folder:
        _report_steps("run", n, folder)
        _write_pixels(n, folder)
        _report_steps("run_arrays", n, folder)
