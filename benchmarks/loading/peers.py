"""A shuffled pass beside torchdata, `datasets`, grain and litdata: RAM, speed, a resume and a killed worker."""

from __future__ import annotations

import pickle
import signal
import subprocess
import sys
import time
from contextlib import suppress
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import pyarrow.compute as pc
import pyarrow.parquet as pq

from benchmarks.support.measure import ROOT, mark, report, watch, workspace
from benchmarks.support.peer_loaders import BATCH_SIZE, PEERS
from benchmarks.support.rows import rows_table

PATIENCE = 30  # Seconds without a batch, after which a loader counts as hung


def imported(name: str) -> None:
    for module in PEERS[name].modules:
        import_module(module)
    mark("imported")


def write(name: str, parquet: str, path: str) -> None:
    imported(name)
    PEERS[name].write(parquet, path)
    mark("written")


def whole_pass(name: str, path: str, n: int) -> None:
    """It leaves the loader's state at nine tenths of the pass beside `path`, with the batch that follows."""
    imported(name)
    loader, total, late = PEERS[name].open(path), 0, n // BATCH_SIZE * 9 // 10
    for number, batch in enumerate(loader):
        total += int(batch.sum())
        if number == 0:
            mark("first")
        elif number == late:
            state = pickle.dumps(loader.state_dict())
        elif number == late + 1:
            Path(f"{path}.state").write_bytes(pickle.dumps((state, batch.tolist())))
    mark("end", total=total)


def resume(name: str, path: str) -> None:
    imported(name)
    state, expected = pickle.loads(Path(f"{path}.state").read_bytes())
    loader = PEERS[name].open(path)
    loader.load_state_dict(pickle.loads(state))
    batch = next(iter(loader))
    mark("first", is_next=batch.tolist() == expected)


def pass_with_a_kill(name: str, path: str) -> None:
    """Prints the sum of the pass, unless the loader raises or hangs."""
    batches = iter(PEERS[name].open(path))
    total = sum(int(batch.sum()) for batch in islice(batches, 20))
    # The largest child is a worker, and no helper of multiprocessing.
    max(psutil.Process().children(), key=lambda child: child.memory_info().rss).kill()
    signal.alarm(PATIENCE)
    while (batch := next(batches, None)) is not None:
        total += int(batch.sum())
        signal.alarm(PATIENCE)
    print(total)


def after_a_kill(name: str, path: str, total: int) -> str:
    code = f"import {__name__} as peers; peers.pass_with_a_kill({name!r}, {path!r})"
    printed = Path(f"{path}.printed")
    with printed.open("w") as output:
        process = psutil.Popen([sys.executable, "-c", code], cwd=ROOT, stdout=output, stderr=subprocess.DEVNULL)
    workers: set[psutil.Process] = set()
    while process.poll() is None:
        with suppress(psutil.Error):
            workers.update(process.children(recursive=True))
        time.sleep(0.2)
    for worker in workers:  # A hung loader leaves them behind.
        with suppress(psutil.Error):
            worker.kill()
    if process.returncode:
        return f"no batch for {PATIENCE} s" if process.returncode == -signal.SIGALRM else "an error"
    return "every row" if printed.read_text().split()[-1] == str(total) else "rows are lost"


def seconds(marks: dict[str, Any], start: str, end: str) -> float:
    return marks[end]["time"] - marks[start]["time"]


def measure(name: str, parquet: Path, n: int, total: int) -> str:
    path = str(parquet.with_name(name))
    written, _ = watch(__name__, "write", name, str(parquet), path)
    marks, readings = watch(__name__, "whole_pass", name, path, n)
    assert marks["end"]["total"] == total, f"{name} did not give every row once"
    resumed, _ = watch(__name__, "resume", name, path)
    peak = max(reading["extra"] for reading in [*readings, *marks.values()])
    results = [
        f"{peak:,.0f} MB of extra RAM",
        f"{n / seconds(marks, 'first', 'end'):,.0f} rows a second",
        f"{seconds(written, 'imported', 'written'):.1f} s to write",
        f"{seconds(marks, 'imported', 'first'):.1f} s to the first batch",
        f"{seconds(resumed, 'imported', 'first'):.2f} s to resume at 90%",
        "with the next batch" if resumed["first"]["is_next"] else "with another batch",
    ]
    report(f"{name}, {n:,} rows", ", ".join(results))
    return path


def main(quick: bool = False) -> None:
    sizes = [34_000] if quick else [200_000, 2_000_000]
    for n in sizes:
        table = rows_table(n)
        total = pc.sum(pc.utf8_length(table["drawing"])).as_py()
        with workspace(n * 3000 / 2**30) as folder:
            pq.write_table(table.select(["drawing", "word"]), parquet := folder / "rows.parquet")
            for name in PEERS:
                path = measure(name, parquet, n, total)
                if n == sizes[0]:
                    report(f"{name}, after a worker is killed", after_a_kill(name, path, total))
