"""Speed against stock fastai and the loaders people would switch to, on the same rows."""

from __future__ import annotations

import json
import pickle
import statistics
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
from fastai.vision.all import RandomSplitter
from torch.utils.data import DataLoader

from benchmarks.support.measure import interleaved, median_ratio, report, workspace
from benchmarks.support.pipelines import light, our_loaders, real_drawings, stock_loaders
from benchmarks.support.rows import CLASSES, class_table, dataframe
from fastai_memsafe import SafeRandomSplitter, SharedFrame, safe_dataloaders
from fastai_memsafe.core.order.plan import EpochOrder
from fastai_memsafe.core.storage.table import Table, write_batches
from fastai_memsafe.core.storage.view import view_of
from fastai_memsafe.demo import doodle_block

USED = ["drawing", "word"]


class PickledRows:
    """Every row pickled into one array: the usual cure for copy-on-write."""

    def __init__(self, rows: list[tuple[str, str]]) -> None:
        pickles = [pickle.dumps(row, protocol=5) for row in rows]
        self.ends = np.cumsum([0, *map(len, pickles)])
        self.bytes = memoryview(np.frombuffer(b"".join(pickles), np.uint8))

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, i: int) -> tuple[str, str]:
        return pickle.loads(self.bytes[self.ends[i] : self.ends[i + 1]])


class HandWritten(torch.utils.data.Dataset):
    def __init__(self, rows: Any, ids: dict[str, int]) -> None:
        self.rows, self.ids = rows, ids

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, i: int) -> tuple[torch.Tensor, int]:
        drawing, word = self.rows[i]
        return light(drawing), self.ids[word]


def _hugging_face(df: pd.DataFrame, folder: Any) -> Any:
    """Saved and mapped from disk, which is how it keeps RAM flat."""
    try:
        import datasets
    except ImportError:
        print('Skipping Hugging Face datasets: pip install ".[benchmark]"')
        return None
    datasets.disable_progress_bars()
    datasets.Dataset.from_pandas(df[USED]).save_to_disk(folder / "hf")
    return datasets.load_from_disk(folder / "hf")


def _compare(
    title: str, runs: dict[str, Callable[[], Any]], rows: int, targets: dict[str, float], rounds: int = 7
) -> None:
    """`targets` gives how many times faster than each peer we aim to be."""
    seconds = interleaved(runs, rounds)
    for name, times in seconds.items():
        result = f"{statistics.median(times) / rows * 1e6:.3g} µs a row"
        if name == "ours":
            report(f"{title}: fastai_memsafe", result)
            continue
        ratio = median_ratio(times, seconds["ours"])
        target = (f"{targets[name]:g}x", ratio >= targets[name]) if name in targets else ()
        report(f"{title}: {name}", f"{result}; ours is {ratio:.2f}x as fast", *target)


def _random_batches(n: int, fetch: Callable[[np.ndarray], Any]) -> Callable[[], None]:
    rng = np.random.default_rng(0)
    return lambda: deque(map(fetch, rng.integers(0, n, (400, 256))), maxlen=0)


def _fetch(frame: SharedFrame) -> Callable[[], None]:
    """As a loader reads a batch for two `ColReader`s. Pages are touched first, as they are for the peers in RAM."""
    for label in USED:
        deque(frame._table.column(label).pieces([np.arange(len(frame))]), maxlen=0)
    return _random_batches(len(frame), lambda positions: list(map(frame._block(positions).__getitem__, USED)))


def row_access(df: pd.DataFrame, pickled: PickledRows, hf: Any) -> None:
    n, used = len(df), df[USED].astype(object)
    # pandas would join a column's chunks again for every batch, which takes hundreds of times as long.
    arrow = pa.Table.from_pandas(df[USED]).combine_chunks().to_pandas()
    peers = {
        "pickled list": lambda positions: [pickled[i] for i in positions.tolist()],
        "pandas with Python strings": lambda positions: [used[label].to_numpy()[positions].tolist() for label in USED],
        "pandas with Arrow strings": lambda positions: [arrow[label].array.take(positions).tolist() for label in USED],
        **({"datasets": lambda positions: hf[positions.tolist()]} if hf else {}),
    }
    ours = _fetch(SharedFrame(df))
    runs = {"ours": ours, **{name: _random_batches(n, fetch) for name, fetch in peers.items()}}
    _compare("256 random rows", runs, 400 * 256, dict.fromkeys(peers, 2))
    tables = (class_table(number, 10 * n // CLASSES).select(USED) for number in range(CLASSES))
    large = view_of(SharedFrame, Table(write_batches(class_table(0, 1).select(USED).schema, tables)))
    seconds = interleaved({"small": ours, "large": _fetch(large)}, 7)
    growth = median_ratio(seconds["large"], seconds["small"])
    report(f"Cost of a row at {10 * n:,} rows against {n:,}", f"{growth:.2f}x", "at most 1.5x", growth <= 1.5)


def _next_batches(dl: Any, count: int) -> Callable[[], None]:
    """Rounds share one iterator, so that no peer pays for its shuffle again and again."""
    batches = (batch for _ in range(10**6) for batch in dl)
    return lambda: deque(islice(batches, count), maxlen=0)


def light_loading(df: pd.DataFrame, rows: list[Any], pickled: PickledRows, hf: Any) -> None:
    built, seconds = {}, {}
    for name, build in {"ours": our_loaders, "stock fastai": stock_loaders}.items():  # Once each: stock takes minutes.
        started = time.perf_counter()
        built[name] = build(df, num_workers=0).train
        seconds[name] = time.perf_counter() - started
    ratio = seconds["stock fastai"] / seconds["ours"]
    result = f"{seconds['ours']:.1f} s; stock fastai {seconds['stock fastai']:.0f} s, so ours is {ratio:.0f}x as fast"
    report(f"DataFrame to DataLoaders, {len(df):,} rows", result, "20x", ratio >= 20)
    ids = dict(built["ours"].vocab.o2i)
    torch_loader = partial(DataLoader, batch_size=256, shuffle=True)
    built["hand-written torch"] = torch_loader(HandWritten(rows, ids))
    built["pickled list"] = torch_loader(HandWritten(pickled, ids))
    if hf:
        encoded = hf.with_transform(lambda b: {"x": list(map(light, b["drawing"])), "y": [ids[w] for w in b["word"]]})
        built["datasets"] = torch_loader(encoded)
    runs = {name: _next_batches(dl, 60) for name, dl in built.items()}
    _compare("Light transform", runs, 60 * 256, {"stock fastai": 20, "hand-written torch": 0.8}, 9)


def drawing() -> None:
    if (frame := real_drawings()) is None:
        return
    df = frame.to_pandas()
    df["drawing"] = df["drawing"].map(json.dumps)  # as in Kaggle's files
    df = pd.concat([df] * 2, ignore_index=True)
    for workers in (0, 2):
        options = {"bs": 256, "num_workers": workers}
        ours = safe_dataloaders(doodle_block(SafeRandomSplitter(0.01, 0), 64), df, **options)
        stock = doodle_block(RandomSplitter(0.01, 0), 64).dataloaders(df, **options)
        runs = {name: partial(deque, dls.train, maxlen=0) for name, dls in (("ours", ours), ("stock fastai", stock))}
        _compare(f"Real drawings at 64 px, {workers} workers", runs, len(ours.train) * 256, {"stock fastai": 3}, 3)


def indices(n: int) -> None:
    def ours() -> None:
        deque(EpochOrder(n, n, 0, seed=0).blocks(), maxlen=0)

    _compare("Shuffled indices", {"ours": ours, "randperm": lambda: torch.randperm(n).tolist()}, n, {"randperm": 0.5})
    firsts = {str(size): lambda size=size: EpochOrder(size, size, 0, 0).take(range(256)) for size in (10**6, 10**10)}
    small, large = interleaved(firsts, 21).values()
    report("First batch of indices, 10^10 items against 10^6", f"{median_ratio(large, small):.2f}x the time")


def main(quick: bool = False) -> None:
    torch.set_num_threads(1)
    df = dataframe(50_000 if quick else 1_000_000)
    rows = list(zip(df["drawing"].tolist(), df["word"].tolist(), strict=True))
    with workspace(len(df) * 5000 / 2**30) as folder:
        pickled, hf = PickledRows(rows), _hugging_face(df, folder)
        row_access(df, pickled, hf)
        light_loading(df, rows, pickled, hf)
    indices(len(df))
    del df, rows, pickled, hf  # Workers are forked next, and that costs more in a large process.
    drawing()
