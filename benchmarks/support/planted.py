"""Real training runs, healthy or with one planted fault, for the diagnosis benchmark and its tests."""

from __future__ import annotations

import os
import resource
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.callback.all import Callback, ShortEpochCallback
from fastai.data.core import DataLoaders, TfmdDL
from fastai.learner import Learner
from torch import nn
from torch.utils.data import DataLoader, Subset

from fastai_memsafe import RAMTrackerCallback
from fastai_memsafe.core.memory import diagnose as diagnosis
from fastai_memsafe.core.system.limits import usable_cpus

KB = 1024


class Rows:
    """A dataset of random numbers. `touch(self, index)` is where a fault goes."""

    def __init__(self, n: int, touch: Callable[[Rows, int], Any] | None = None, width: int = 8, **held: Any) -> None:
        self.n, self.touch, self.width, self.kept = n, touch, width, []
        vars(self).update(held)

    def __len__(self) -> int:
        return self.n

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        if index >= self.n:
            raise IndexError(index)
        if self.touch:
            self.touch(self, index)
        return np.full(self.width, index % 7, np.float32), np.ones(1, np.float32)


class EachBatch(Callback):
    """Calls `action(self)` after each training batch."""

    run_valid = False

    def __init__(self, action: Callable[[EachBatch], Any]) -> None:
        self.action, self.kept = action, []

    def after_batch(self) -> None:
        self.action(self)


@dataclass
class Run:
    dataset: Any
    loader: str = "fastai"  # Or "torch" or "safe"
    workers: int = 2
    bs: int = 16
    epochs: int = 1
    hidden: int = 16
    shuffle: bool = True
    callbacks: list[Callback] = field(default_factory=list)

    def loaders(self) -> DataLoaders:
        workers, valid = self.workers, Rows(4 * self.bs)
        if self.loader == "torch":
            train = DataLoader(self.dataset, self.bs, shuffle=self.shuffle, num_workers=workers)
            return DataLoaders(train, DataLoader(valid, self.bs))
        kind = TfmdDL
        if self.loader == "safe":
            from fastai_memsafe import SafeDL as kind
        train = kind(self.dataset, bs=self.bs, shuffle=self.shuffle, num_workers=workers)
        return DataLoaders(train, kind(valid, bs=self.bs, num_workers=0))

    def learner(self, folder: str | Path = ".") -> Learner:
        model = nn.Sequential(nn.Linear(8, self.hidden), nn.ReLU(), nn.Linear(self.hidden, 1))
        return Learner(self.loaders(), model, loss_func=nn.MSELoss(), path=folder, cbs=self.callbacks)

    def fit(self, folder: str | Path = ".", **options: Any) -> RAMTrackerCallback:
        learn, ram = self.learner(folder), RAMTrackerCallback(**options)
        with learn.no_bar(), learn.no_logging(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            learn.fit(self.epochs, cbs=ram)
        return ram


def filled(kilobytes: float) -> np.ndarray:
    return np.ones(int(kilobytes * KB), np.uint8)


def _strings(n: int, length: int) -> list[str]:
    return [f"{number:0{length}d}" for number in range(n)]


def _read_some(items: Any, index: int, count: int = 16) -> None:
    """Each item of the dataset reads `count` rows, which makes a short epoch cover a long table."""
    for row in range(index * count, (index + 1) * count):
        items[row % len(items)]


def copied_list(n: int = 100_000, length: int = 300, **options: Any) -> Run:
    return Run(Rows(2400, lambda rows, i: _read_some(rows.texts, i, n // 2400), texts=_strings(n, length)), **options)


def copied_paths(n: int, **options: Any) -> Run:
    paths = [Path(f"train/{name}.png") for name in _strings(n, 40)]
    return Run(Rows(2400, lambda rows, i: _read_some(rows.paths, i, n // 2400), paths=paths), **options)


def copied_column(n: int = 100_000, **options: Any) -> Run:
    frame = pd.DataFrame({"drawing": pd.Series(_strings(n, 350), dtype=object), "key": np.arange(n)})
    return Run(Rows(2400, lambda rows, i: _read_some(rows.df["drawing"].values, i, n // 2400), df=frame), **options)


def unread_list(**options: Any) -> Run:
    return Run(Rows(2400, texts=_strings(150_000, 300)), **options)


def listed_subset(n: int) -> Run:
    """The split is a long list, of which the run uses the start."""

    class Start(Subset):
        def __len__(self) -> int:
            return 1600

    return Run(Start(Rows(n), list(range(n))), "torch")


def listed_shuffle(n: int, **options: Any) -> Run:
    return Run(Rows(n), callbacks=[ShortEpochCallback(1600 / n, short_valid=False)], **options)


def worker_leak(kilobytes: float, n: int = 2400, small: bool = False, **options: Any) -> Run:
    def leak(rows: Rows, index: int) -> None:
        rows.kept.append(_strings(int(kilobytes * 4), 200) if small else filled(kilobytes))

    return Run(Rows(n, leak), **options)


def main_leak(keep: Callable[[EachBatch], Any], n: int = 2400, **options: Any) -> Run:
    return Run(Rows(n), callbacks=[EachBatch(lambda cb: cb.kept.append(keep(cb)))], **options)


def kept_graph(cb: EachBatch) -> torch.Tensor:
    """A second forward pass, whose activations no `backward` frees."""
    return cb.model(cb.x).mean()


def open_files(every: int, limit: int, **options: Any) -> Run:
    """Lowers this process's limit on open files."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return Run(Rows(2400, lambda rows, i: i % every or os.open(os.devnull, os.O_RDONLY)), **options)


def large_batches(kilobytes: int, **options: Any) -> Run:
    """Tells this process that /dev/shm has the 64 MB of a default container."""
    diagnosis.shm_free = lambda: 64 * KB * KB
    return Run(Rows(320, width=kilobytes * KB // 4), **options)


def warm_cache(**options: Any) -> Run:
    return Run(Rows(3200, lambda rows, i: len(rows.kept) < 150 and rows.kept.append(filled(300))), **options)


def one_step(at: int, **options: Any) -> Run:
    step = EachBatch(lambda cb: cb.train_iter == at and cb.kept.append(filled(100 * KB)))
    return Run(Rows(2400), callbacks=[step], **options)


def worker_step(**options: Any) -> Run:
    return Run(Rows(2400, lambda rows, i: i == 1200 and rows.kept.append(filled(80 * KB))), shuffle=False, **options)


def churn(**options: Any) -> Run:
    """Items that need scratch memory of very different sizes, and keep none."""
    return Run(Rows(1600, lambda rows, i: filled(1 + i * 7919 % 4000)), **options)


def paced(run: Run, seconds: float) -> Run:
    run.callbacks.append(EachBatch(lambda cb: time.sleep(seconds)))
    return run


# name: (the right cause or None, whether it shows to `diagnose`, to `report()` or to both, the run)
RUNS: dict[str, tuple[str | None, str, Callable[[], Run]]] = {
    "list of 100k strings": ("copy-on-write", "both", copied_list),
    "list of 600k short strings": ("copy-on-write", "both", lambda: copied_list(600_000, 12, loader="torch")),
    "list of 150k paths": ("copy-on-write", "both", lambda: copied_paths(150_000)),
    "object column, 1 worker": ("copy-on-write", "both", lambda: copied_column(workers=1)),
    "object column, 3 epochs": ("copy-on-write", "both", lambda: copied_column(loader="torch", epochs=3)),
    "Subset of 2M indices": ("index-list", "both", lambda: listed_subset(2_000_000)),
    "fastai shuffle of 500k": ("index-list", "both", lambda: listed_shuffle(500_000)),
    "torch shuffle of 2M": ("index-list", "both", lambda: listed_shuffle(2_000_000, loader="torch")),
    "workers keep 10 KB an item": ("worker-leak", "both", lambda: worker_leak(10)),
    "workers keep 200 KB an item": ("worker-leak", "both", lambda: worker_leak(200, loader="torch")),
    "workers keep small strings": ("worker-leak", "both", lambda: worker_leak(40, small=True)),
    "workers leak in 3 epochs": ("worker-leak", "both", lambda: worker_leak(60, 960, epochs=3, loader="torch")),
    "SafeDL workers keep 50 KB": ("worker-leak", "both", lambda: worker_leak(50, loader="safe")),
    "callback keeps 150 KB": ("main-leak", "report", lambda: main_leak(lambda cb: filled(150), workers=0)),
    "callback keeps 3 MB": ("main-leak", "report", lambda: main_leak(lambda cb: torch.ones(3 * 2**18))),
    "callback keeps graphs": ("main-leak", "report", lambda: main_leak(kept_graph, hidden=8192, loader="torch")),
    "leak over 6 epochs": ("main-leak", "report", lambda: main_leak(lambda cb: filled(500), 400, epochs=6)),
    "cache without workers": ("main-leak", "both", lambda: worker_leak(30, workers=0)),
    "16 MB batches": ("shared-memory", "diagnose", lambda: large_batches(KB, loader="torch")),
    "32 MB batches, 1 worker": ("shared-memory", "diagnose", lambda: large_batches(2 * KB, workers=1)),
    "workers leave files open": ("descriptors", "both", lambda: open_files(4, 1024)),
    "main leaves files open": ("descriptors", "both", lambda: open_files(16, 512, workers=0, loader="torch")),
    "one worker too many": ("oversubscribed", "both", lambda: Run(Rows(800), workers=usable_cpus() + 1)),
    "three workers too many": ("oversubscribed", "both", lambda: Run(Rows(800), "torch", usable_cpus() + 3)),
    "plain fastai": (None, "both", lambda: Run(Rows(2400))),
    "plain torch, 4 epochs": (None, "both", lambda: Run(Rows(800), "torch", epochs=4)),
    "plain SafeDL, 2 epochs": (None, "both", lambda: Run(Rows(1600), "safe", epochs=2)),
    "no workers, 2,000 batches": (None, "both", lambda: Run(Rows(8000), workers=0, bs=4)),
    "wide model": (None, "both", lambda: Run(Rows(1600), hidden=200_000, bs=32)),
    "slow batches": (None, "both", lambda: paced(Run(Rows(640)), 0.05)),
    "a list that is never read": (None, "both", unread_list),
    "workers fill a bounded cache": (None, "both", warm_cache),
    "main fills a bounded cache": (None, "both", lambda: warm_cache(workers=0)),
    "one step in the main process": (None, "both", lambda: one_step(90)),
    "one step in a worker": (None, "both", lambda: worker_step(loader="torch")),
    "scratch memory of all sizes": (None, "both", churn),
}
