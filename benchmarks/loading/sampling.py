"""Balanced and weighted epochs at 10M rows."""

from __future__ import annotations

import statistics
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import WeightedRandomSampler

from benchmarks.support.measure import interleaved, mark, median_ratio, report, watch, workspace
from benchmarks.support.pipelines import our_loaders
from benchmarks.support.rows import CLASSES
from fastai_memsafe import SharedFrame

CHOICES = {"uniform": {}, "balanced": {"balance_by": "word"}, "weighted": {"weights": "weight"}}
EPOCH = 102_400


def write_rows(path: str, n: int) -> None:
    """Short strokes, so that the choice of rows is a larger share of a row's cost than it is with real ones."""
    generator, words = np.random.default_rng(0), pa.array([f"word {number}" for number in range(CLASSES)])
    weights = generator.random(n)
    word = words.take((CLASSES * generator.random(n) ** 3).astype(np.int32))
    drawing = pa.array(generator.integers(0, 10**9, n)).cast(pa.string())
    pq.write_table(pa.table({"drawing": drawing, "word": word, "weight": weights}), f"{path}.parquet")
    SharedFrame.from_files(f"{path}.parquet").save(path)


def run(dl: object) -> None:
    for _ in dl:
        pass


def our_epoch(path: str, choice: str) -> None:
    mark("imported")
    dls = our_loaders(SharedFrame.open(path), epoch_size=EPOCH, num_workers=0, **CHOICES[choice])
    mark("built")
    run(dls.train)
    mark("done")


def torchs_epoch(path: str) -> None:
    mark("imported")
    weights = torch.tensor(SharedFrame.open(path)["weight"].to_numpy())
    indices = iter(WeightedRandomSampler(weights, len(weights)))
    first = next(indices)
    mark("built")
    run(islice(indices, EPOCH))
    mark("done", first=first)


def weighted_epochs(n: int) -> None:
    with workspace(2) as folder:
        write_rows(path := str(folder / "rows"), n)
        runs = {name: ("our_epoch", path, name) for name in CHOICES}
        for name, call in {**runs, "torch's WeightedRandomSampler, indices only": ("torchs_epoch", path)}.items():
            marks, readings = watch("benchmarks.loading.sampling", *call, every=0.05)
            peak = max(reading["extra"] for reading in [*readings, *marks.values()])
            result = f"{peak:.0f} MB, {marks['built']['time'] - marks['imported']['time']:.1f} s to set up"
            has_target = name in ("balanced", "weighted")
            report(f"Extra RAM, {n:,} rows, {name}", result, *(("100 MB", peak <= 100) if has_target else ()))
        rows = SharedFrame.open(path)
        loaders = {
            name: our_loaders(rows, epoch_size=EPOCH, num_workers=0, **one).train for name, one in CHOICES.items()
        }
        seconds = interleaved({name: lambda dl=dl: run(dl) for name, dl in loaders.items()})
        for name in ("balanced", "weighted"):
            ratio = median_ratio(seconds["uniform"], seconds[name])
            rate = EPOCH / statistics.median(seconds[name])
            report(f"Rows a second, {name}", f"{rate:,.0f}, {ratio:.2f}x a uniform epoch", "0.8x", ratio >= 0.8)


def main(quick: bool = False) -> None:
    weighted_epochs(200_000 if quick else 10_000_000)
