"""What a store larger than RAM costs: shuffled rows from a cold disk, and the page tables of a billion rows."""

from __future__ import annotations

import json
import mmap
import os
import statistics
import time
import zlib
from collections import deque
from collections.abc import Callable
from itertools import islice, pairwise
from unittest.mock import patch

import numpy as np
import psutil
import torch

from benchmarks.storage.stores import as_if_large, evict
from benchmarks.support.measure import mark, median_ratio, report, watch, workspace
from benchmarks.support.pipelines import our_loaders
from benchmarks.support.rows import dataframe
from fastai_memsafe import SafeDataLoader, SharedFrame
from fastai_memsafe.core.storage import pages
from fastai_memsafe.core.storage.store import Store
from fastai_memsafe.core.storage.table import Table
from fastai_memsafe.core.storage.view import column_of

BS = 256
BATCHES = 40  # So few that, as in a store larger than RAM, hardly a page of text is met twice
WORKERS = 4
COLUMNS = {"drawing": 350, "word": 9}  # And the bytes of a value


def _serial_faults(path: str, seed: int) -> Callable[[], object]:
    """The peer: one page for each row, through a mapping without read-ahead."""
    with open(path, "rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    content.madvise(mmap.MADV_RANDOM)
    places = np.random.default_rng(seed).permutation(len(content) // mmap.PAGESIZE)[: BATCHES * BS] * mmap.PAGESIZE
    return lambda: [content[place] for place in places.tolist()]


def _values(path: str, seed: int) -> Callable[[], object]:
    """What a loader does to read its rows, without the rest of its work."""
    frame = SharedFrame.open(path)
    batches = np.random.default_rng(seed).integers(0, len(frame), (BATCHES + 1, BS))

    def read() -> None:
        for positions, following in pairwise(batches):
            for label in COLUMNS:
                column_of(frame, label).ask_for(following)
            for label in COLUMNS:
                column_of(frame, label).values(positions)

    return read


def _loader(path: str, seed: int) -> Callable[[], object]:
    batches = iter(our_loaders(SharedFrame.open(path), bs=BS, num_workers=0, seed=seed).train)
    next(batches)
    return lambda: deque(islice(batches, BATCHES), maxlen=0)


COLD_READERS = {"serial faults": _serial_faults, "their values": _values, "a loader with the light transform": _loader}


def cold_rounds(path: str, n: int, rounds: int) -> None:
    def cost(read: Callable[[], object]) -> tuple[float, float, float]:
        """For a row: CPU seconds, seconds, and pages from the disk."""
        before = time.process_time(), time.perf_counter(), me.io_counters().read_bytes / 4096
        read()
        after = time.process_time(), time.perf_counter(), me.io_counters().read_bytes / 4096
        return tuple((np.subtract(after, before) / (BATCHES * BS)).tolist())

    torch.set_num_threads(1)
    SharedFrame(dataframe(n)[list(COLUMNS)]).save(path)
    me, costs = psutil.Process(), {name: [] for name in COLD_READERS}
    with as_if_large():
        for seed in range(rounds):
            for name, reader in COLD_READERS.items():
                evict(path)
                costs[name].append(cost(reader(path, seed)))
    mark("end", costs=costs, size=os.path.getsize(path))


def write_hollow_store(path: str, n: int, rows: np.ndarray) -> None:
    """A store of `n` rows in a sparse file. Only the offsets of `rows` are written, and their texts are zero bytes."""
    SharedFrame(dataframe(340)[list(COLUMNS)]).save(path)
    footer, end = Store.open(path).file.footer, pages.PAGE
    with open(path, "wb", buffering=0) as file:
        file.write(pages.HEAD.pack(pages.MAGIC, pages.STORE_VERSION))
        for layout, width in zip(footer["arrays"], COLUMNS.values(), strict=True):
            layout.update(length=n, buffers=[None, [end, 8 * (n + 1)], [end + 8 * (n + 1), width * n]])
            for row in rows.tolist():
                os.pwrite(file.fileno(), (np.array([row, row + 1], "<i8") * width).tobytes(), end + 8 * row)
            end += ((8 + width) * n // pages.PAGE + 2) * pages.PAGE
        footer["meta"]["rows"] = footer["meta"]["index"]["range"][1] = n
        footer.update(checksums_at=end, footer_at=end + 8 * end // pages.PAGE)
        text = json.dumps(footer).encode()
        os.pwrite(file.fileno(), text + pages.TAIL.pack(len(text), zlib.crc32(text), pages.MAGIC), footer["footer_at"])


def _lengths(rows: list) -> list[int]:
    return [len(row.drawing) + len(row.word) for row in rows]


def read_hollow_store(path: str, n: int, n_rows: int) -> None:
    """A page table serves 2 MB of a file, so these few rows make a worker fill nearly all that an epoch would."""
    mark("imported")
    rows = np.sort(np.random.default_rng(0).integers(0, n, n_rows))
    write_hollow_store(path, n, rows)
    for name, most_mapped in (("ours", pages.MOST_MAPPED), ("all mapped", 2**62)):
        with patch.object(pages, "MOST_MAPPED", most_mapped):
            frame = SharedFrame._of(Table(Store.open(path, is_trusted=True))).iloc[np.repeat(rows, WORKERS)]
        dl = SafeDataLoader(frame, 1024, shuffle=True, num_workers=WORKERS, collate_fn=_lengths)
        for number, lengths in enumerate(dl, 1):
            assert set(lengths) == {sum(COLUMNS.values())}
            if number == len(dl):
                mark(name)


def report_cold(path: str, n: int, rounds: int) -> None:
    cold = watch(__name__, "cold_rounds", path, n, rounds, every=5)[0]["end"]
    peer_cpu, peer_wall, _ = zip(*cold["costs"].pop("serial faults"), strict=True)
    report("A page by serial faults", f"{statistics.median(peer_cpu) * 1e6:.0f} µs of CPU")
    for name, costs in cold["costs"].items():
        cpu, wall, pages_read = zip(*costs, strict=True)
        ratio = median_ratio(peer_cpu, cpu)
        report(
            f"Shuffled rows of a cold {cold['size'] / 2**20:.0f} MB store, {name}",
            f"{ratio:.2f} rows in the CPU time of such a page, {median_ratio(peer_wall, wall):.2f} in its wall time, "
            f"at {statistics.median(pages_read):.1f} pages a row",
            "1.3",
            ratio >= 1.3,
        )


def report_page_tables(path: str, n: int, n_rows: int) -> None:
    marks = watch(__name__, "read_hollow_store", path, n, n_rows, every=5)[0]
    ours, peer = (marks[name]["page_tables"] - marks["imported"]["page_tables"] for name in ("ours", "all mapped"))
    result = f"{ours:.0f} MB, against {peer:.0f} MB with every short value mapped"
    report(f"Page tables for {n:,} rows, {WORKERS} workers", result, "100 MB", ours <= 100)


def main(quick: bool = False) -> None:
    n, rounds, n_hollow, n_rows = (100_000, 1, 10**7, 1000) if quick else (1_500_000, 5, 10**9, 24_000)
    with workspace(2) as folder:
        report_page_tables(f"{folder}/hollow.frame", n_hollow, n_rows)
        report_cold(f"{folder}/rows.frame", n, rounds)
