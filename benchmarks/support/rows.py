"""Generated rows with the shape of the Quick, Draw! competition: about 350 bytes each, in 340 classes."""

from __future__ import annotations

import json
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

CLASSES = 340


@cache
def _drawings() -> pa.Array:
    rng = np.random.default_rng(0)
    shapes = ([(2, rng.integers(4, 14)) for _ in range(rng.integers(2, 7))] for _ in range(4096))
    return pa.array([json.dumps([rng.integers(0, 256, shape).tolist() for shape in strokes]) for strokes in shapes])


def class_table(number: int, n: int) -> pa.Table:
    rng = np.random.default_rng(number)
    return pa.table(
        {
            "countrycode": pa.array(["US", "GB", "NA", "DE"]).take(rng.integers(0, 4, n)),
            "drawing": _drawings().take(rng.integers(0, 4096, n)),
            "key_id": rng.integers(4 * 10**15, 7 * 10**15, n),
            "recognized": rng.random(n) < 0.9,
            "timestamp": pa.repeat("2017-03-08 21:12:07.266040", n),
            "word": pa.repeat(f"class {number:03d}", n),
        }
    )


def _class_sizes(n: int) -> list[int]:
    return [n // CLASSES + (number < n % CLASSES) for number in range(CLASSES)]


def write_csvs(folder: Path, n: int) -> str:
    """Write `n` rows as one CSV file for each class, and return their glob."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, size in enumerate(_class_sizes(n)):
        pyarrow.csv.write_csv(class_table(number, size), folder / f"class {number:03d}.csv")
    return str(folder / "*.csv")


def linked_csvs(folder: Path, n: int, distinct: int = 5_000_000) -> str:
    """As `write_csvs`, but past `distinct` rows the files are hard links, which are read and stored like any others."""
    copies = -(-n // distinct)
    pattern = write_csvs(folder, n // copies)
    for file in sorted(folder.glob("*.csv")):
        for copy in range(1, copies):
            file.with_stem(f"{file.stem} copy {copy}").hardlink_to(file)
    return pattern


def rows_table(n: int) -> pa.Table:
    return pa.concat_tables(class_table(number, size) for number, size in enumerate(_class_sizes(n)))


def dataframe(n: int) -> pd.DataFrame:
    return rows_table(n).to_pandas()
