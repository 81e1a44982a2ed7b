"""The CPU time of JSON Lines and numeric CSV to a store, beside pyarrow streaming them to a flushed Arrow file."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.json

from benchmarks.support.measure import mark, median_ratio, report, watch, workspace
from benchmarks.support.rows import dataframe
from fastai_memsafe.core.frame import SharedFrame

ROWS = 10_000  # These are written again and again, up to the size of the file.


def tables() -> dict[tuple[str, str], pd.DataFrame]:
    rng = np.random.default_rng(0)
    codes = {f"c{i}": [f"v{n}" for n in rng.integers(0, 100, ROWS)] for i in range(6)}
    mixed = pd.DataFrame(codes | {f"x{i}": rng.normal(size=ROWS).round(4) for i in range(10)})
    words = np.array(["".join(rng.choice(list("etaoinshrdlu"), rng.integers(2, 9))) for _ in range(2000)])
    texts = [" ".join(rng.choice(words, 200)) for _ in range(ROWS)]
    drawings = dataframe(ROWS)
    chats = [[{"role": role, "content": text[:300]} for role in ("user", "model")] for text in texts]
    return {
        ("CSV", "codes and short floats"): mixed,
        ("CSV", "floats of 17 digits"): pd.DataFrame(rng.normal(size=(ROWS, 10))).add_prefix("x"),
        ("CSV", "whole numbers"): pd.DataFrame(rng.integers(0, 1000, (ROWS, 16))).add_prefix("x"),
        ("JSON Lines", "codes and short floats"): mixed,
        ("JSON Lines", "drawings"): drawings.assign(drawing=drawings["drawing"].map(json.loads)),
        ("JSON Lines", "long texts"): pd.DataFrame({"id": range(ROWS), "text": texts}),
        ("JSON Lines", "lists of objects"): pd.DataFrame({"id": range(ROWS), "messages": chats}),
    }


def write_file(folder: Path, kind: str, df: pd.DataFrame, size: int) -> tuple[str, int]:
    path = folder / ("rows.csv" if kind == "CSV" else "rows.jsonl")
    if kind == "CSV":
        header, rows = ",".join(df) + "\n", df.to_csv(index=False, header=False)
    else:
        header, rows = "", df.to_json(orient="records", lines=True, date_format="iso")
    repeats = max(size // len(rows), 1)
    with path.open("w") as file:
        file.writelines([header, *[rows] * repeats])
        file.flush()
        os.fsync(file.fileno())
    return str(path), repeats * len(df)


def with_from_files(path: str) -> int:
    return len(SharedFrame.from_files(path))


def with_pyarrow(path: str) -> int:
    rows, reader = 0, (pyarrow.csv.open_csv if path.endswith(".csv") else pyarrow.json.open_json)(path)
    with open(Path(path).with_suffix(".arrow"), "wb") as file:
        with pa.ipc.new_file(file, reader.schema) as writer:
            for batch in reader:
                writer.write_batch(batch)
                rows += len(batch)
        file.flush()
        os.fsync(file.fileno())
    os.remove(file.name)  # As our temporary store is
    return rows


def take_turns(path: str, n: int, rounds: int) -> None:
    def cpu_seconds(convert: Callable[[str], int]) -> float:
        started = time.process_time()
        assert convert(path) == n
        return time.process_time() - started

    turns = [(cpu_seconds(with_from_files), cpu_seconds(with_pyarrow)) for _ in range(rounds + 1)]
    ours, theirs = zip(*turns[1:], strict=True)  # The first turn only warms up.
    mark("end", ours=ours, theirs=theirs)


def main(quick: bool = False) -> None:
    size, rounds = (0, 1) if quick else (64 * 2**20, 9)
    with workspace(0.5) as folder:
        for (kind, content), df in tables().items():
            path, n = write_file(folder, kind, df, size)
            seconds = watch("benchmarks.storage.text_formats", "take_turns", path, n, rounds, every=1)[0]["end"]
            ratio = median_ratio(seconds["ours"], seconds["theirs"])
            ours, theirs = min(seconds["ours"]), min(seconds["theirs"])
            result = f"{ours:.2f} s against {theirs:.2f} s at best: {ratio:.2f}x in the median"
            report(f"{kind} of {content}, {n:,} rows, CPU time against pyarrow", result, "1.3x", ratio <= 1.3)


if __name__ == "__main__":
    main()
