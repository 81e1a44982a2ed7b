"""Accuracy on the real data: against stock fastai, and with hard mining."""

from __future__ import annotations

import re
import statistics
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from fastai.vision.all import (
    CategoryBlock,
    ColReader,
    DataBlock,
    Learner,
    RandomSplitter,
    TransformBlock,
    accuracy,
    set_seed,
)

from benchmarks.support.measure import report
from benchmarks.support.pipelines import real_drawings, real_queries
from fastai_memsafe import HardMiningCallback, SafeRandomSplitter, SharedFrame, safe_dataloaders
from fastai_memsafe.demo import doodle_block, small_cnn

WORD_BINS = 4096


def drawing_learner(rows: Any, seed: int, stock: bool = False) -> Learner:
    build, splitter = (DataBlock.dataloaders, RandomSplitter) if stock else (safe_dataloaders, SafeRandomSplitter)
    dls = build(doodle_block(splitter(0.2, seed)), rows, bs=64, num_workers=0)
    return Learner(dls, small_cnn(dls.c), metrics=accuracy)


def bag_of_words(text: str) -> torch.Tensor:
    bag = torch.zeros(WORD_BINS)
    bag[[zlib.crc32(word.encode()) % WORD_BINS for word in re.findall(r"\w+", text.lower())]] = 1
    return bag


def query_learner(rows: SharedFrame, seed: int) -> Learner:
    dblock = DataBlock(
        (TransformBlock(bag_of_words), CategoryBlock),
        get_x=ColReader("text"),
        get_y=ColReader("category"),
        splitter=SafeRandomSplitter(0.2, seed),
    )
    dls = safe_dataloaders(dblock, rows, bs=64, num_workers=0)
    model = torch.nn.Sequential(torch.nn.Linear(WORD_BINS, 128), torch.nn.ReLU(), torch.nn.Linear(128, dls.c))
    return Learner(dls, model, metrics=accuracy)


def report_accuracy(
    title: str, learner: Callable[[int], Learner], seeds: int, epochs: int, mined: bool = False
) -> None:
    scores = []
    for seed in range(seeds):
        set_seed(seed)
        learn = learner(seed)
        with learn.no_bar(), learn.no_logging():
            learn.fit_one_cycle(epochs, 0.01, cbs=[HardMiningCallback()] if mined else [])
        scores.append(learn.final_record[-1])
    spread = f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}"
    report(
        f"Accuracy, {title}, {epochs} {'hard-mined' if mined else 'shuffled'} epochs", f"{spread} over {seeds} seeds"
    )


def main(quick: bool = False) -> None:
    torch.set_num_threads(1)
    seeds, epochs = (2, 2) if quick else (3, 5)
    if (drawings := real_drawings()) is not None:
        stock = partial(drawing_learner, drawings.to_pandas(), stock=True)
        report_accuracy("drawings, stock fastai", stock, seeds, epochs)
        for mined in (False, True):
            report_accuracy("drawings", partial(drawing_learner, drawings), seeds, epochs, mined)
    if (queries := real_queries()) is not None:
        for mined in (False, True):
            report_accuracy("queries", partial(query_learner, queries), seeds, epochs, mined)
