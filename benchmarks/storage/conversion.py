"""340 CSV files to a SharedFrame, beside the two libraries that also write their rows to a mapped file."""

from __future__ import annotations

import glob
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import fastprogress  # noqa: F401 (fastai imports it too, so it belongs in the baseline)
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from benchmarks.support.measure import mark, median_ratio, report, watch, workspace
from benchmarks.support.rows import CLASSES, write_csvs
from fastai_memsafe.core.frame import SharedFrame


def with_from_files(files: list[str], folder: str) -> int:
    return len(SharedFrame.from_files(files, cache=folder))


def with_pyarrow(files: list[str], folder: str) -> int:
    rows = 0
    with open(Path(folder, "rows.arrow"), "wb") as file:
        with pa.ipc.new_file(file, pyarrow.csv.open_csv(files[0]).schema) as writer:
            for path in files:
                for batch in pyarrow.csv.open_csv(path):
                    writer.write_batch(batch)
                    rows += len(batch)
        file.flush()
        os.fsync(file.fileno())
    return rows


def with_datasets(files: list[str], folder: str) -> int:
    import datasets

    datasets.disable_progress_bars()
    return len(datasets.Dataset.from_csv(files, cache_dir=folder))


CONVERTERS: dict[str, Callable[[list[str], str], int]] = {
    "from_files": with_from_files,
    "pyarrow.csv streamed to a flushed Arrow file": with_pyarrow,
    "Hugging Face datasets": with_datasets,
}


def take_turns(pattern: str, n: int, rounds: int) -> None:
    os.environ["HF_HUB_OFFLINE"] = os.environ["HF_DATASETS_OFFLINE"] = "1"
    files = sorted(glob.glob(pattern))
    cpu: dict[str, list[float]] = {name: [] for name in CONVERTERS}
    wall: dict[str, list[float]] = {name: [] for name in CONVERTERS}
    for turn in range(rounds + 1):
        for name, convert in CONVERTERS.items():
            with tempfile.TemporaryDirectory(dir=Path(pattern).parent) as folder:
                started, started_cpu = time.perf_counter(), time.process_time()
                rows = convert(files if turn else files[:5], folder)  # The first turn only warms up.
                if turn:
                    assert rows == n
                    cpu[name].append(time.process_time() - started_cpu)
                    wall[name].append(time.perf_counter() - started)
    mark("end", CPU=cpu, wall=wall)


def convert(patterns: list[str]) -> None:
    mark("start")
    frame = SharedFrame.from_files(patterns)
    mark("end", rows=len(frame))


def read_with_pandas(patterns: list[str]) -> None:
    mark("start")
    df = pd.concat(pd.read_csv(file) for file in glob.glob(patterns[0])[::2])
    mark("end", rows=len(df))


def report_ram(function: str, patterns: list[str], who: str, limit: int | None = None) -> None:
    marks, readings = watch("benchmarks.storage.conversion", function, patterns)
    peak, end = max(reading["extra"] for reading in [*readings, marks["end"]]), marks["end"]
    result = f"{peak:.0f} MB, and {end['extra']:.0f} MB left afterwards"
    verdict = (f"{limit} MB", peak <= limit) if limit else ()
    report(f"Peak extra RAM of {who}, for {end['rows']:,} rows", result, *verdict)


def main(quick: bool = False) -> None:
    n, rounds, repeats = (34_000, 1, 1) if quick else (2_000_000, 3, 5)
    with workspace(n * 450 * (1 + repeats) / 2**30) as folder:
        pattern = write_csvs(folder, n)
        os.sync()  # Or the disk would still be busy with the input.
        seconds = watch("benchmarks.storage.conversion", "take_turns", pattern, n, rounds, every=1)[0]["end"]
        for clock in ("CPU", "wall"):
            ours = seconds[clock].pop("from_files")
            for peer, theirs in seconds[clock].items():
                ratio = median_ratio(ours, theirs)
                result = f"{min(ours):.2f} s against {min(theirs):.2f} s at best: {ratio:.2f}x the time in the median"
                verdict = ("1x", ratio <= 1) if clock == "CPU" else ()
                report(f"{n:,} rows in {CLASSES} CSV files, {clock} time, against {peer}", result, *verdict)
        report_ram("convert", [pattern] * repeats, "from_files", limit=200)
        report_ram("read_with_pandas", [pattern], "read_csv and concat")


if __name__ == "__main__":
    main()
