"""RAM of a language model's loaders, from a Parquet file of text to batches, beside stock fastai.

Both sides split on spaces and apply no rules: spaCy and fastai's rules would add minutes, and keep nothing for each
token. Stock fastai runs on less text, since it would need gigabytes for the largest.
"""

from __future__ import annotations

import time
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from fastai.text.all import BaseTokenizer, ColReader, DataBlock, RandomSplitter, TextBlock

from benchmarks.support.measure import mark, report, watch, workspace
from fastai_memsafe import SafeRandomSplitter, SharedFrame, safe_dataloaders

WORDS, WORDS_IN_A_TEXT, BATCHES = 50_000, 200, 200


def write_texts(path: Path, megabytes: int) -> None:
    """Texts of about the length of a film review, whose words follow Zipf's law."""
    rng = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = pa.array(["".join(rng.choice(letters, length)) for length in rng.integers(2, 9, WORDS)])
    written = 0
    with pq.ParquetWriter(path, pa.schema([("text", pa.string())])) as writer:
        while written < megabytes * 2**20:
            ranks = (WORDS ** rng.random(500 * WORDS_IN_A_TEXT)).astype(np.int64) - 1
            texts = pc.binary_join(pa.ListArray.from_arrays(np.arange(501) * WORDS_IN_A_TEXT, words.take(ranks)), " ")
            writer.write_table(pa.table({"text": texts}))
            written += texts.nbytes


def load(path: str, is_ours: bool) -> None:
    mark("imported")
    block = TextBlock.from_df("text", is_lm=True, tok=BaseTokenizer(), rules=[], n_workers=2)
    splitter = SafeRandomSplitter(0.1, seed=0) if is_ours else RandomSplitter(0.1, seed=0)
    dblock = DataBlock(block, get_x=ColReader("text"), splitter=splitter)
    if is_ours:
        dls = safe_dataloaders(dblock, SharedFrame.from_files(path), num_workers=2)
    else:
        dls = dblock.dataloaders(pd.read_parquet(path), num_workers=2)
    mark("built")
    batches = iter(dls.train)
    next(batches)
    started = time.perf_counter()
    tokens = sum(x.numel() for x, _ in islice(batches, BATCHES))
    mark("end", rate=tokens / (time.perf_counter() - started))


def main(quick: bool = False) -> None:
    runs = [(2, False), (2, True)] if quick else [(20, False), (20, True), (200, True)]
    with workspace(1 if quick else 2) as folder:
        for megabytes, is_ours in runs:
            path = folder / f"{megabytes}.parquet"
            if not path.exists():
                write_texts(path, megabytes)
            marks, readings = watch(__name__, "load", str(path), is_ours, every=0.05)
            peak = max(reading["extra"] for reading in [*readings, *marks.values()])
            seconds, rate = marks["built"]["time"] - marks["imported"]["time"], marks["end"]["rate"]
            report(
                f"Language model's loaders, {megabytes} MB of text, {'ours' if is_ours else 'stock'}",
                f"{peak:,.0f} MB of extra RAM; built in {seconds:.0f} s; {rate:,.0f} tokens a second",
                *(("at most 200 MB", peak <= 200) if is_ours else ()),
            )
