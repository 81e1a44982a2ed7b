"""The CPU time of a numeric CSV cell as the same cells are laid out in more columns, beside pandas."""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.support.measure import mark, median_ratio, report, watch, workspace
from fastai_memsafe.core.frame import SharedFrame

WIDTHS = (100, 5000)


def cpu_seconds(read: Callable[[str], object], path: str) -> float:
    started = time.process_time()
    read(path)
    return time.process_time() - started


def take_turns(paths: list[str], rounds: int) -> None:
    turns = [[cpu_seconds(SharedFrame.from_files, path) for path in paths] for _ in range(rounds)]
    mark("end", ours=list(zip(*turns, strict=True)), pandas=[cpu_seconds(pd.read_csv, path) for path in paths])


def convert(path: str) -> None:
    mark("start")
    mark("end", seconds=cpu_seconds(SharedFrame.from_files, path))


def write_table(path: Path, cells: int, width: int) -> str:
    columns = np.random.default_rng(0).normal(size=(width, cells // width)).round(4)
    pyarrow.csv.write_csv(pa.table({f"f{i}": column for i, column in enumerate(columns)}), path)
    return str(path)


def refused(path: str) -> None:
    with suppress(ValueError):
        SharedFrame.from_files(path)
        raise AssertionError(f"{path} was not refused")


def main(quick: bool = False) -> None:
    cells, widest, rounds = (500_000, 8000, 1) if quick else (3_000_000, 32_332, 2)
    with workspace(0.2) as folder:
        paths = [write_table(folder / f"{width}.csv", cells, width) for width in WIDTHS]
        seconds = watch("benchmarks.storage.wide_csv", "take_turns", paths, rounds, every=1)[0]["end"]
        for width, ours, theirs in zip(WIDTHS, seconds["ours"], seconds["pandas"], strict=True):
            ratio = median_ratio(ours, seconds["ours"][0])
            result = (
                f"{min(ours) / cells * 1e9:.0f} ns, {ratio:.1f}x that at 100 (pandas: {theirs / cells * 1e9:.0f} ns)"
            )
            verdict = ("3x", ratio <= 3) if width == 5000 else ()
            report(f"A cell at {width:,} columns, of {cells:,} cells", result, *verdict)
        # This width has no target, and is the slowest by far, so one run gives both its figures.
        path = write_table(folder / "widest.csv", cells, widest)
        marks, readings = watch("benchmarks.storage.wide_csv", "convert", path, every=0.02)
        peak = max(reading["extra"] for reading in [*readings, marks["end"]])
        result = f"{marks['end']['seconds'] / cells * 1e9:.0f} ns, with a peak of {peak:.0f} MB of extra RAM"
        report(f"A cell at {widest:,} columns, of {cells:,} cells", result)
        (folder / "wide.csv").write_text(",".join(map(str, range(1_000_000))))
        (folder / "keys.jsonl").write_text("".join(f'{{"k{i}": 1}}\n' for i in range(10_001)))
        for name, what in (("wide.csv", "a million columns"), ("keys.jsonl", "10,001 JSON keys")):
            took = cpu_seconds(refused, str(folder / name))
            report(f"Refusing {what}", f"{took:.2f} s", "1 s", took <= 1)


if __name__ == "__main__":
    main()
