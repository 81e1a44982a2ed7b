"""Supervised workers: a fit through random faults and outages, and the time to recover."""

from __future__ import annotations

import errno
import multiprocessing
import os
import random
import signal
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
import psutil
import torch
from fastai.vision.all import Callback, CancelFitException, PILImageBW, Transform

from benchmarks.support.chaos import fit_and_digest, noisy_learner
from benchmarks.support.measure import report

DEATHS = (signal.SIGKILL, signal.SIGSEGV, signal.SIGTERM, signal.SIGABRT)
OUTAGE_ERRORS = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOENT)
LONGEST_OUTAGE = 3.0


class Storage(Transform):
    """Fails for every image while it is away."""

    def __init__(self) -> None:
        self.back_at, self.error = multiprocessing.RawValue("d"), multiprocessing.RawValue("i")

    def encodes(self, image: PILImageBW) -> PILImageBW:
        if time.monotonic() < self.back_at.value:
            raise OSError(self.error.value, os.strerror(self.error.value))
        return image


class Saboteur(Callback):
    """Strikes workers and storage until the loader has warned of enough, and times each replacement."""

    def __init__(self, faults: int, outages: Sequence[float], storage: Storage) -> None:
        self.faults, self.outages, self.storage = faults, outages, storage
        self.random, self.strikes = random.Random(0), 0
        self.faults_seen = self.outages_seen = 0
        self.noticed: list[float] = []
        self.recoveries: list[float] = []

    def hear(self, message: object, *_: object) -> None:
        if "being replaced" in str(message):
            self.faults_seen += 1
            self.noticed.append(time.monotonic())
        self.outages_seen += "waits for up to" in str(message)

    def before_batch(self) -> None:
        # A replacement during an outage also waits for the storage, so it is not timed.
        self.recoveries += [time.monotonic() - at for at in self.noticed if at > self.storage.back_at.value + 2]
        self.noticed.clear()

    def is_done(self) -> bool:
        return self.faults_seen >= self.faults and self.outages_seen >= len(self.outages)

    def before_step(self) -> None:
        if self.faults_seen < self.faults and self.random.random() < 0.45:
            self.strikes += 1
            fault = signal.SIGSTOP if self.strikes % 100 == 15 else self.random.choice(DEATHS)
            with suppress(psutil.Error, IndexError):
                self.random.choice(psutil.Process().children()).send_signal(fault)
        if self.outages_seen < len(self.outages) and self.iter % 20 == 10:
            self.storage.error.value = OUTAGE_ERRORS[self.outages_seen % len(OUTAGE_ERRORS)]
            self.storage.back_at.value = time.monotonic() + self.outages[self.outages_seen]


class StopWhen(Callback):
    """Ends the fit after the first epoch for which `is_done(epoch)` holds."""

    order = 100  # After the Recorder

    def __init__(self, is_done: Callable[[int], bool]) -> None:
        self.is_done = is_done

    def after_epoch(self) -> None:
        if self.is_done(self.epoch):
            raise CancelFitException


def soak(faults: int, outages: int, longest: float) -> None:
    epochs, storage = faults // 25 + 1, Storage()
    saboteur = Saboteur(faults, np.geomspace(0.1, longest, outages).tolist(), storage)
    learn = noisy_learner(num_workers=2, stall_seconds=longest + 0.5, on_bad_item="skip")
    for dl in learn.dls.loaders:
        dl.after_item.add(storage)
    with warnings.catch_warnings():
        warnings.simplefilter("always")
        warnings.showwarning = saboteur.hear
        disturbed = fit_and_digest(learn, epochs, [saboteur, StopWhen(lambda _: saboteur.is_done())])
    as_long = StopWhen(lambda epoch: epoch == learn.epoch)
    same = disturbed == fit_and_digest(noisy_learner(num_workers=0), epochs, [as_long])
    skipped = sum(len(dl.skipped) for dl in learn.dls.loaders)
    report(
        f"{saboteur.faults_seen} worker faults and {saboteur.outages_seen} outages of 0.1 to {longest:g} s in one fit",
        f"{'identical' if same else 'different'} weights and losses, {skipped} rows skipped",
        "identical, none skipped",
        same and not skipped and saboteur.is_done(),
    )
    if saboteur.recoveries:
        median, worst = statistics.median(saboteur.recoveries), max(saboteur.recoveries)
        report("From detection to the next batch", f"median {median:.3f} s, worst {worst:.3f} s", "0.5 s", worst <= 0.5)


def main(quick: bool = False) -> None:
    torch.set_num_threads(1)
    if quick:
        soak(20, 2, 0.5)
    else:
        soak(200, 20, LONGEST_OUTAGE)
