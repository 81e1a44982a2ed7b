"""`SafeDL` beside torch's and torchdata's loaders: batches a second, and the time to resume."""

from __future__ import annotations

import statistics
import time
from collections import deque
from collections.abc import Callable, Sized
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, default_collate
from torchdata.stateful_dataloader import StatefulDataLoader

from benchmarks.resuming.plain_loop import Noisy
from benchmarks.support.measure import interleaved, median_ratio, report
from fastai_memsafe import SafeDL


class Pair(NamedTuple):
    x: torch.Tensor
    y: int


@dataclass
class Record:
    x: torch.Tensor
    names: list[str]


def collate_records(samples: list[dict[str, Any]]) -> Record:
    """torch's `default_collate` takes no dataclass, so one comes from a collate function."""
    return Record(default_collate([sample["x"] for sample in samples]), [sample["name"] for sample in samples])


def batch_speed(title: str, dataset: Sized, workers: int, rounds: int, **options: Any) -> None:
    """Whole shuffled epochs, with the start of their workers."""
    classes = {"ours": SafeDL, "torch": DataLoader, "torchdata": StatefulDataLoader}
    options |= {"batch_size": 64, "shuffle": True, "num_workers": workers}
    loaders = {name: cls(dataset, **options) for name, cls in classes.items()}
    seconds = interleaved({name: partial(deque, dl, maxlen=0) for name, dl in loaders.items()}, rounds)
    ours = seconds.pop("ours")
    ratios = {name: median_ratio(times, ours) for name, times in seconds.items()}
    against = ", ".join(f"{ratio:.2f}x as fast as {name}" for name, ratio in ratios.items())
    result = f"{statistics.median(ours) / len(loaders['ours']) * 1000:.2f} ms each, {against}"
    report(f"{title}, {workers} workers", result, "1x", min(ratios.values()) >= 1)


def seconds_to_resume(make: Callable[[], Any], state: dict[str, Any]) -> float:
    started, dl = time.perf_counter(), make()
    dl.load_state_dict(state)
    next(iter(dl))
    return time.perf_counter() - started


class Indices(Noisy):
    """So cheap to read that a whole epoch can be run, to get the state at its end."""

    def __getitems__(self, indices: list[int]) -> list[int]:
        return indices


def late_resume(n: int) -> None:
    seconds = {}
    for name, kind in (("ours", SafeDL), ("torchdata", StatefulDataLoader)):

        def make(kind: type = kind) -> Any:
            return kind(Indices(n), batch_size=1000, shuffle=True, num_workers=0, collate_fn=len)

        dl = make()
        for number, _ in enumerate(dl):
            if number == len(dl) - 2:
                state = dl.state_dict()
        seconds[name] = statistics.median(seconds_to_resume(make, state) for _ in range(3))
    result = f"{seconds['ours']:.3f} s; torchdata {seconds['torchdata']:.2f} s"
    report(f"Resuming at the last batch of {n:,} rows", result, "faster", seconds["ours"] < seconds["torchdata"])


def main(quick: bool = False) -> None:
    torch.set_num_threads(1)
    light, large, rounds = (6400, 256, 2) if quick else (64_000, 1536, 5)
    for workers in (0, 2):
        batch_speed("Light batches", Noisy(light), workers, rounds)
        batch_speed("64x3x224x224 batches (38 MB)", Noisy(large, (3, 224, 224)), workers, rounds)
    small, count = torch.rand(16), light // 5
    batch_speed("Light batches of named tuples", [Pair(small, 0)] * count, 2, rounds)
    batch_speed("Light batches of dicts with strings", [{"x": small, "y": 0, "name": "cat.png"}] * count, 2, rounds)
    records = [{"x": small, "name": "cat.png"}] * count
    batch_speed("Light batches as dataclasses", records, 2, rounds, collate_fn=collate_records)
    late_resume(100_000 if quick else 10_000_000)
