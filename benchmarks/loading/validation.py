"""Validation on two ranks whose outputs are wide, beside stock fastai."""

from __future__ import annotations

import gc
import io
import multiprocessing
import os
import statistics
import time
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import torch
from fastai.distributed import DistributedDL
from fastai.vision.all import CrossEntropyLossFlat, DataLoaders, Learner, TfmdDL, accuracy

from benchmarks.loading.ranks import become_rank, free_port
from benchmarks.support.measure import median_ratio, proc_mb, report
from fastai_memsafe import SafeDL

BATCHES, BS, TOKENS = 4, 16, 64


def own_accuracy(logits: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    return accuracy(logits, target)


def _broadcast(dl: DistributedDL, values: list[int], rank: int) -> list[int]:
    """fastai's own needs CUDA."""
    torch.distributed.broadcast(shared := torch.tensor(values), rank)
    return shared.tolist()


def _cost(kind: type, metric: Any, words: int) -> tuple[float, float]:
    """The megabytes that a validation adds at its peak, and its CPU seconds for a batch."""
    torch.manual_seed(0)
    rows = [(text, text) for text in torch.randint(words, (2 * BATCHES * BS, TOKENS))]
    dls = DataLoaders(*(kind(rows, bs=BS, num_workers=0) for _ in range(2)), device="cpu")
    model = torch.nn.Sequential(torch.nn.Embedding(words, 8), torch.nn.Linear(8, words))
    learn = Learner(dls, model, CrossEntropyLossFlat(), metrics=metric)
    with redirect_stdout(io.StringIO()), learn.distrib_ctx(cpu=True, sync_bn=False):
        gc.collect()  # Or else an earlier learner could be freed meanwhile, and hide some of the peak.
        Path("/proc/self/clear_refs").write_text("5")
        before, started = proc_mb(os.getpid(), "status")["VmHWM"], time.process_time()
        learn.validate()
        return proc_mb(os.getpid(), "status")["VmHWM"] - before, (time.process_time() - started) / BATCHES


def _rank(rank: int, port: int, words: int, rounds: int) -> None:
    become_rank(rank, 2, port)
    torch.set_num_threads(1)
    DistributedDL._broadcast = _broadcast
    for metric, title in ((accuracy, "`accuracy`"), (own_accuracy, "a metric of one's own")):
        runs = [[_cost(kind, metric, words) for kind in (SafeDL, TfmdDL)] for _ in range(rounds + 1)][1:]
        (our_mb, our_seconds), (mb, seconds) = (
            map(list, zip(*costs, strict=True)) for costs in zip(*runs, strict=True)
        )
        larger, slower = statistics.median(our_mb) / max(1, statistics.median(mb)), median_ratio(our_seconds, seconds)
        result = (
            f"{statistics.median(our_mb):.0f} MB and {statistics.median(our_seconds):.2f} s a batch: "
            f"{larger:.2f}x and {slower:.2f}x stock fastai's"
        )
        if rank == 0:
            measure = f"Validation on 2 ranks, {BS * TOKENS * words * 4 / 2**20:.0f} MB of logits each, with {title}"
            report(measure, result, "1.5x", max(larger, slower) <= 1.5)


def main(quick: bool = False) -> None:
    arguments = (free_port(), 1000, 1) if quick else (free_port(), 10_000, 3)
    ranks = [multiprocessing.get_context("fork").Process(target=_rank, args=(rank, *arguments)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    if any(process.exitcode for process in ranks):
        raise SystemExit("A rank has failed.")
