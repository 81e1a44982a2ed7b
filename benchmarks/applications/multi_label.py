"""RAM and time of a multi-label vocabulary: five of 1,000 tags in each row, as text with a delimiter.

One validation row has a tag of its own. That is the slowest case, since every training row must then be read.
"""

from __future__ import annotations

import io
import time
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from fastai.data.all import ColReader, DataBlock, MultiCategoryBlock

from benchmarks.support.measure import mark, report, watch, workspace
from fastai_memsafe import SafeRandomSplitter, SharedFrame, safe_dataloaders

SPLITTER = SafeRandomSplitter(seed=0)
BLOCK = 100_000


def write_tags(path: Path, n: int) -> None:
    rng = np.random.default_rng(0)
    tags = pa.array([f"tag{number}" for number in range(1000)])
    held_out = SPLITTER(range(n))[1][0]
    with pq.ParquetWriter(path, pa.schema([("tags", pa.string())]), compression="none", use_dictionary=False) as writer:
        for start in range(0, n, BLOCK):
            rows = np.arange(start, min(n, start + BLOCK))
            cells = pc.binary_join_element_wise(*(tags.take(rng.integers(1000, size=len(rows))) for _ in range(5)), " ")
            writer.write_table(pa.table({"tags": pc.if_else(rows == held_out, "rare", cells)}))


def build(store: str, is_ours: bool) -> None:
    mark("imported")
    rows = SharedFrame.open(store)
    dblock = DataBlock([MultiCategoryBlock], get_x=ColReader("tags", label_delim=" "), splitter=SPLITTER)
    started = time.process_time()
    dls = safe_dataloaders(dblock, rows) if is_ours else dblock.dataloaders(rows.to_pandas())
    assert len(dls.vocab) == 1000
    mark("end", seconds=time.process_time() - started)


def main(quick: bool = False) -> None:
    small, large = (20_000, 200_000) if quick else (1_000_000, 10_000_000)
    microseconds = {}
    with workspace(large * 100 / 2**30) as folder:
        for n, is_ours in ((10_000 if quick else 50_000, False), (small, True), (large, True)):
            write_tags(folder / "tags.parquet", n)
            with redirect_stdout(io.StringIO()):  # Its progress bar
                SharedFrame.from_files(folder / "tags.parquet").save(folder / "tags.frame")
            marks, readings = watch(__name__, "build", str(folder / "tags.frame"), is_ours, every=0.02)
            peak = max(reading["extra"] for reading in [*readings, marks["end"]])
            microseconds[n] = 1e6 * marks["end"]["seconds"] / n
            report(
                f"Multi-label vocabulary, {n:,} rows, {'ours' if is_ours else 'stock'}",
                f"{peak:,.0f} MB of extra RAM, {microseconds[n]:.2f} µs of CPU a row",
                *(("at most 100 MB", peak <= 100) if is_ours else ()),
            )
    ratio = microseconds[large] / microseconds[small]
    report(
        f"Time for a row at {large:,} rows, over that at {small:,}", f"{ratio:.2f}", "linear: at most 1.5", ratio <= 1.5
    )
