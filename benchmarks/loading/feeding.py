"""What a large batch costs the training thread, beside torch's `DataLoader`."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.loading.torch_loader import Noise
from benchmarks.support.measure import median_ratio, report
from fastai_memsafe import SafeDataLoader


def thread_seconds(dl: Iterable[Any], reads: bool) -> float:
    """This thread's CPU time for a typical batch: to get it and to drop the last. `reads` touches each of its pages."""
    marks = []
    for images, _ in dl:
        if reads:
            images.view(-1)[::1024].sum()
        marks.append(time.thread_time())
    return statistics.median(later - earlier for earlier, later in pairwise(marks))


def compare(title: str, reads: bool, batches: int, rounds: int) -> None:
    dataset = Noise(64 * batches, (3, 224, 224))
    seconds: dict[type, list[float]] = {SafeDataLoader: [], DataLoader: []}
    for _ in range(rounds):
        for kind, times in seconds.items():
            times.append(thread_seconds(kind(dataset, 64, num_workers=2, multiprocessing_context="fork"), reads))
    ours, torchs = (1000 * statistics.median(times) for times in seconds.values())
    ratio = median_ratio(*seconds.values())
    report(title, f"{ours:.2f} ms, {ratio:.2f}x torch's {torchs:.1f} ms", "0.25x", ratio <= 0.25)


def main(quick: bool = False) -> None:
    torch.set_num_threads(1)
    batches, rounds = (8, 1) if quick else (24, 3)
    compare("The training thread, for a 38 MB batch", False, batches, rounds)
    compare("The same, if it reads a number from each page", True, batches, rounds)
