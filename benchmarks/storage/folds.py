"""Five folds of 10M rows in 340 classes: RAM and time, beside scikit-learn."""

from __future__ import annotations

import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.support.measure import mark, report, watch, workspace
from benchmarks.support.rows import CLASSES
from fastai_memsafe import SafeFoldSplitter, SharedFrame


def write_rows(folder: Path, n: int) -> str:
    rng = np.random.default_rng(0)
    words = pa.array([f"class {number:03d}" for number in range(CLASSES)]).take(rng.integers(0, CLASSES, n))
    players = rng.integers(0, n // 4, n)
    SharedFrame(pd.DataFrame({"word": pd.arrays.ArrowStringArray(words), "player": players})).save(
        folder / "rows.frame"
    )
    return str(folder / "rows.frame")


def ours(path: str, argument: str, label: str) -> None:
    frame = SharedFrame.open(path)
    mark("start", cpu=time.process_time())
    sizes = [len(SafeFoldSplitter(fold, **{argument: label})(frame)[1]) for fold in range(5)]  # type: ignore[arg-type]
    mark("end", cpu=time.process_time(), sizes=sizes)


def theirs(path: str) -> None:
    from sklearn.model_selection import StratifiedKFold

    codes, _ = SharedFrame.open(path)["word"].factorize()  # Not counted, and far quicker for it than text
    mark("start", cpu=time.process_time())
    sizes = [len(valid) for _, valid in StratifiedKFold(shuffle=True, random_state=0).split(codes, codes)]
    mark("end", cpu=time.process_time(), sizes=sizes)


def run(what: str, n: int, limit: int | None, function: str, *args: str) -> None:
    marks, readings = watch("benchmarks.storage.folds", function, *args, every=0.02)
    start, end = marks["start"], marks["end"]
    assert sum(end["sizes"]) == n
    peak = max(reading["extra"] for reading in [*readings, end])
    result = f"{peak:.0f} MB extra, {end['cpu'] - start['cpu']:.1f} s of CPU, sizes within {np.ptp(end['sizes']):,}"
    verdict = (f"{limit} MB", peak <= limit) if limit else ()
    report(f"Five folds of {n:,} rows, {what}", result, *verdict)


def main(quick: bool = False) -> None:
    n = 200_000 if quick else 10_000_000
    with workspace(1) as folder:
        path = write_rows(folder, n)
        run("stratified by text", n, 100, "ours", path, "stratify", "word")
        run("grouped, at four rows a group", n, 100, "ours", path, "group", "player")
        run("by scikit-learn's StratifiedKFold, from integer codes", n, None, "theirs", path)


if __name__ == "__main__":
    main()
