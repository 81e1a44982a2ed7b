"""The RAM and time of an Arrow stream, `assign_by_block` and `concat` on ten million rows."""

from __future__ import annotations

import time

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


def run(n: int) -> None:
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
    last = rows.iloc[-1000:].to_pandas()
    assert folds.iloc[-1000:]["fold"].equals(_fold(last))


def main(quick: bool = False) -> None:
    n = 200_000 if quick else 10_000_000
    with workspace(n * 500 / 2**30):
        marks, readings = watch(__name__, "run", n, every=0.02)
    before, *steps = marks.values()
    for step in steps:
        peak = max(r["extra"] for r in [*readings, step] if before["time"] <= r["time"] <= step["time"])
        result = f"{peak:.0f} MB of extra RAM"
        if "cpu" in before:
            result += f", {step['cpu'] - before['cpu']:.1f} s of CPU"
        report(f"{n:,} rows: {step['name']}", result, "at most 100 MB", peak <= 100)
        before = step
