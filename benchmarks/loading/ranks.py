"""What a second rank adds in RAM, at two numbers of rows."""

from __future__ import annotations

import gc
import io
import multiprocessing
import os
import socket
from contextlib import redirect_stdout
from typing import Any

import fastai.distributed  # noqa: F401 (gives `Learner.distrib_ctx`)
from fastai.vision.all import Callback, Learner

from benchmarks.support.measure import mark, report, watch, workspace
from benchmarks.support.pipelines import our_loaders, tiny_model
from benchmarks.support.rows import write_csvs
from fastai_memsafe import SharedFrame


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def become_rank(rank: int, size: int, port: int) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")


def _rank(rank: int, size: int, port: int, pattern: str, cache: str, barrier: Any) -> None:
    become_rank(rank, size, port)
    # A full collection copies the objects of the imports. One comes sooner or later, so each run counts it.
    gc.collect()

    def pause_to_be_measured(callback: Any) -> None:
        if callback.training and callback.iter == 500:
            barrier.wait(600), barrier.wait(600)

    rows = SharedFrame.from_files(pattern, cache=cache)
    learn = Learner(our_loaders(rows, 1000 / len(rows), epoch_size=520 * 256 * size, num_workers=1), tiny_model())
    with redirect_stdout(io.StringIO()), learn.distrib_ctx(cpu=True, sync_bn=False) if size > 1 else learn.no_bar():
        learn.fit(1, cbs=Callback(after_batch=pause_to_be_measured))


def train(size: int, pattern: str, cache: str) -> None:
    mark("imported")
    port = free_port()
    fork = multiprocessing.get_context("fork")
    barrier = fork.Barrier(size + 1)
    ranks = [fork.Process(target=_rank, args=(rank, size, port, pattern, cache, barrier)) for rank in range(size)]
    for process in ranks:
        process.start()
    barrier.wait(600)
    mark("training")
    barrier.wait(600)
    for process in ranks:
        process.join()


def main(quick: bool = False) -> None:
    added = {}
    for n in (20_000, 200_000) if quick else (1_000_000, 10_000_000):
        with workspace(n * 800 / 2**30) as folder:
            pattern, cache = write_csvs(folder / "csv", n), str(folder / "cache")
            SharedFrame.from_files(pattern, cache=cache)
            one, two = (watch(__name__, "train", size, pattern, cache)[0]["training"]["extra"] for size in (1, 2))
            added[n] = two - one
    small, large = added.values()
    result = ", ".join(f"{extra:.0f} MB at {n:,} rows" for n, extra in added.items())
    report("RAM that a second rank adds", result, "the same, within 10 MB", abs(large - small) <= 10)
