"""A Parquet file of 6 categorical and 10 continuous columns to trained batches, beside stock fastai."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import torch
from fastai.tabular import all as fa

from benchmarks.support.measure import mark, report, report_batches, watch, workspace
from fastai_memsafe import SafeTabularDataLoaders, SharedFrame

CLASSES = {"colour": 8, "city": 300, "product": 5000, "weekday": 7, "shop": 1000, "customer": 20_000}
CONTINUOUS = [f"x{number}" for number in range(10)]
BATCH, TIMED_BATCHES, TRAINED_BATCHES = 1024, 200, 40


def write_table(path: Path, n: int) -> None:
    """Three columns of text, three of ids, ten of floats and a label. Half the floats are float32, and two have NaN."""
    chance, columns = np.random.default_rng(0), {}
    for place, (name, count) in enumerate(CLASSES.items()):
        codes = chance.integers(0, count, n)
        columns[name] = pa.array([f"{name[0]}{code}" for code in range(count)]).take(codes) if place < 3 else codes
    for place, name in enumerate(CONTINUOUS):
        values = chance.standard_normal(n, np.float32 if place % 2 else np.float64) + place
        columns[name] = pa.array(values, mask=chance.random(n) < 0.1 if place < 2 else None)
    columns["label"] = pa.array(["no", "yes"]).take(chance.integers(0, 2, n))
    pa.parquet.write_table(pa.table(columns), path, use_dictionary=[*CLASSES, "label"])


def run(path: str, is_stock: bool) -> None:
    mark("imported")
    started, cpu_started = time.perf_counter(), time.process_time()
    loaders_class, read = fa.TabularDataLoaders, pd.read_parquet
    if not is_stock:
        loaders_class, read = SafeTabularDataLoaders, SharedFrame.from_files
    rows = read(path)
    procs = [fa.Categorify, fa.FillMissing, fa.Normalize]
    dls = loaders_class.from_df(
        rows, procs=procs, cat_names=list(CLASSES), cont_names=CONTINUOUS, y_names="label", bs=BATCH
    )
    mark("set up", seconds=time.perf_counter() - started, cpu_seconds=time.process_time() - cpu_started)

    batches = iter(dls.train)
    next(batches)  # Stock lists the epoch's rows first, which is left out of its time for a row.
    cpu_started = time.process_time()
    count = sum(len(batch[0]) for batch in islice(batches, TIMED_BATCHES))
    mark("loaded", row_us=(time.process_time() - cpu_started) / count * 1e6)
    del batches

    def stop(callback: fa.Callback) -> None:
        if callback.iter + 1 >= min(TRAINED_BATCHES, callback.n_iter):
            mark("trained")
            raise fa.CancelFitException

    learn = fa.tabular_learner(dls, emb_szs=dict.fromkeys(CLASSES, 16))  # By default the model would take 150 MB.
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=fa.Callback(after_batch=stop))


def measure(path: Path, is_stock: bool) -> dict[str, float]:
    marks, readings = watch("benchmarks.applications.tabular", "run", str(path), is_stock, every=0.05)
    everything = [*readings, *marks.values()]
    return {
        "ram": max(reading["extra"] for reading in everything),
        "page_tables": max(reading["page_tables"] for reading in everything),
        **{name: marks["set up"][name] for name in ("seconds", "cpu_seconds")},
        "row_us": marks["loaded"]["row_us"],
    }


class BareGather:
    """The least that a shuffled batch takes: the encoded rows are three arrays in RAM, and each is indexed."""

    def __init__(self, dl: fa.TfmdDL) -> None:
        self.arrays, self.bs = [part.numpy() for part in dl.new(bs=dl.n, shuffle=False).one_batch()], dl.bs

    def __iter__(self) -> Iterator[tuple[torch.Tensor, ...]]:
        order = np.random.permutation(len(self.arrays[0]))
        for start in range(0, len(order) - self.bs + 1, self.bs):
            rows = order[start : start + self.bs]
            yield tuple(torch.from_numpy(array.take(rows, axis=0)) for array in self.arrays)


def small_batches(path: Path, n: int) -> None:
    write_table(path, n)
    procs, names = [fa.Categorify, fa.FillMissing, fa.Normalize], {"cat_names": list(CLASSES), "y_names": "label"}
    dl = SafeTabularDataLoaders.from_df(SharedFrame.from_files(path), procs=procs, bs=64, seed=0, **names).train
    report_batches(f"Tabular: a batch of 64 out of {n:,} rows", dl, BareGather(dl), "a bare gather", at_most=4)


def main(quick: bool) -> None:
    small, large = (5_000, 50_000) if quick else (3_000_000, 30_000_000)
    with workspace(0.1 if quick else 9) as folder:
        small_batches(folder / "small.pq", 5_000 if quick else 200_000)
        path = folder / "rows.parquet"
        write_table(path, small)
        stock, ours = measure(path, is_stock=True), measure(path, is_stock=False)
        for number in range(1, large // small):  # The large table is that file ten times.
            os.link(path, folder / f"rows-{number}.parquet")
        at_large = measure(folder / "*.parquet", is_stock=False)
    report(
        "Tabular: peak extra RAM, Parquet to trained batches",
        f"{ours['ram']:.0f} MB at {small:,} rows and {at_large['ram']:.0f} MB at {large:,} "
        f"(page tables {at_large['page_tables']:.0f} MB); stock {stock['ram']:.0f} MB at {small:,}",
        "200 MB",
        max(ours["ram"], at_large["ram"]) <= 200,
    )
    report(
        f"Tabular: set-up from Parquet at {small:,} rows",
        f"{ours['seconds']:.1f} s ({ours['cpu_seconds']:.1f} s of CPU); stock {stock['seconds']:.1f} s "
        f"({stock['cpu_seconds']:.1f} s of CPU); {at_large['seconds']:.0f} s at {large:,}",
        "no slower",
        ours["seconds"] <= stock["seconds"],
    )
    report(
        f"Tabular: a row in batches of {BATCH:,}",
        f"{ours['row_us']:.2f} µs, and {at_large['row_us']:.2f} at {large:,} rows; stock {stock['row_us']:.1f} µs",
        "5 times faster",
        5 * ours["row_us"] <= stock["row_us"],
    )
