"""`SafeDataLoader` beside torch's `DataLoader`: worker faults, speed, a spawned worker's cost, and the import."""

from __future__ import annotations

import multiprocessing
import os
import random
import signal
import statistics
import subprocess
import sys
import time
import warnings
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import chain, repeat
from typing import Any

import psutil
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from benchmarks.support.measure import ROOT, interleaved, median_ratio, proc_mb, report

DEATHS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM, signal.SIGABRT)


def our_loader(*args: Any, **kwargs: Any) -> Any:
    from fastai_memsafe import SafeDataLoader  # Here, so that torch's spawned worker does not import it.

    return SafeDataLoader(*args, **kwargs)


class Noise:
    def __init__(self, n: int, shape: tuple[int, ...] = (16,)) -> None:
        self.n, self.shape = n, shape

    def __len__(self) -> int:
        return self.n

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full(self.shape, random.random()), index


class NoiseStream(IterableDataset):
    def __init__(self, n: int) -> None:
        self.items = Noise(n)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        info = get_worker_info()
        return map(
            self.items.__getitem__,
            range(len(self.items))[slice(info.id, None, info.num_workers) if info else slice(None)],
        )


def living_workers() -> list[psutil.Process]:
    return [psutil.Process(child.pid) for child in multiprocessing.active_children()]


def through_faults(title: str, dataset: Any, method: str, faults: int) -> None:
    """One fault at a time, until the loader has warned of enough. Every fiftieth is a worker that stops."""
    options = {"batch_size": 8, "num_workers": 2, "seed": 0, "shuffle": not isinstance(dataset, IterableDataset)}
    struck, calm = (
        our_loader(dataset, multiprocessing_context=method, stall_seconds=2, **options),
        our_loader(dataset, **options),
    )
    dice, strikes, made = random.Random(0), 0, []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for number, batch in enumerate(chain.from_iterable(repeat(struck))):
            made.append(batch)
            if (seen := sum("being replaced" in str(warning.message) for warning in caught)) >= faults:
                break
            if number % 8 == 3 and (workers := living_workers()):
                strikes += 1
                dice.choice(workers).send_signal(signal.SIGSTOP if strikes % 50 == 7 else dice.choice(DEATHS))
    pairs = zip(made, chain.from_iterable(repeat(calm)), strict=False)
    same = all(torch.equal(x, other_x) and torch.equal(y, other_y) for (x, y), (other_x, other_y) in pairs)
    result = f"{len(made):,} batches, {'identical' if same else 'different'}"
    report(f"{seen} worker faults, {title}, {method}", result, "identical", same)


def batch_speed(title: str, dataset: Any, workers: int, rounds: int) -> None:
    """Whole epochs, with the start of their workers."""
    options = {"batch_size": 64, "num_workers": workers, "shuffle": not isinstance(dataset, IterableDataset)}
    options |= {"multiprocessing_context": "fork"} if workers else {}
    loaders = {"ours": our_loader(dataset, **options), "torch": DataLoader(dataset, **options)}
    seconds = interleaved({name: partial(deque, dl, maxlen=0) for name, dl in loaders.items()}, rounds)
    ratio = median_ratio(seconds["torch"], seconds["ours"])
    report(f"{title}, {workers} workers", f"{ratio:.2f}x as fast as torch", "1x", ratio >= 1)


def spawned_worker(rounds: int) -> None:
    seconds: dict[str, list[float]] = {"ours": [], "torch": []}
    ram = {}
    for _ in range(rounds):
        for name, kind in (("ours", our_loader), ("torch", DataLoader)):
            started = time.perf_counter()
            batches = iter(kind(Noise(6400), 64, num_workers=1, multiprocessing_context="spawn"))
            next(batches)
            seconds[name].append(time.perf_counter() - started)
            (worker,) = multiprocessing.active_children()
            sizes = proc_mb(worker.pid or 0)
            ram[name] = sizes["Pss_Anon"] + sizes["Pss_Shmem"]
            del batches
    slower, larger = median_ratio(seconds["ours"], seconds["torch"]), ram["ours"] / ram["torch"]
    result = f"{statistics.median(seconds['ours']):.2f} s, {slower:.2f}x torch's"
    report("From spawning a worker to its first batch", result, "1.15x", slower <= 1.15)
    report("Its RAM", f"{ram['ours']:.0f} MB, {larger:.2f}x torch's", "1.15x", larger <= 1.15)


IMPORT = """
import time, psutil, torch
size, started = psutil.Process().memory_info().rss, time.perf_counter()
from fastai_memsafe import Checkpointer, SafeDataLoader
print(time.perf_counter() - started, (psutil.Process().memory_info().rss - size) / 2**20)
"""


def import_cost(rounds: int) -> None:
    runs = [subprocess.check_output([sys.executable, "-c", IMPORT], cwd=ROOT).split() for _ in range(rounds)]
    seconds, size = (statistics.median(map(float, column)) for column in zip(*runs, strict=True))
    result = f"{seconds:.2f} s, {size:.0f} MB of RSS"
    report(
        "Importing `SafeDataLoader` and `Checkpointer`, after torch",
        result,
        "0.6 s, 60 MB",
        seconds < 0.6 and size < 60,
    )


def main(quick: bool = False) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    light, large, rounds, faults = (6400, 256, 2, 2) if quick else (64_000, 1536, 5, 200)
    import_cost(rounds)
    for workers in (0, 2):
        batch_speed("Light batches", Noise(light), workers, rounds)
        batch_speed("64x3x224x224 batches (38 MB)", Noise(large, (3, 224, 224)), workers, rounds)
        batch_speed("Light batches of a stream", NoiseStream(light), workers, rounds)
    spawned_worker(rounds)
    for method in ("fork", "spawn"):
        through_faults("map-style", Noise(2000), method, faults)
        through_faults("stream", NoiseStream(2000), method, faults)
