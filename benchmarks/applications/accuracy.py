"""Accuracy on the real drawings: 3 epochs of a 3-layer CNN at 32 px, against stock fastai."""

from __future__ import annotations

import statistics

import torch
from fastai.vision.all import DataBlock, Learner, RandomSplitter, accuracy, set_seed

from benchmarks.support.measure import report
from benchmarks.support.pipelines import real_drawings
from fastai_memsafe import SafeRandomSplitter, safe_dataloaders
from fastai_memsafe.demo import doodle_block, small_cnn


def main(quick: bool = False) -> None:
    if (frame := real_drawings()) is None:
        return
    torch.set_num_threads(1)
    contestants = {
        "stock fastai": (DataBlock.dataloaders, RandomSplitter, frame.to_pandas()),
        "fastai_memsafe": (safe_dataloaders, SafeRandomSplitter, frame),
    }
    for name, (build, splitter, rows) in contestants.items():
        scores = []
        for seed in range(2 if quick else 3):
            set_seed(seed)
            dls = build(doodle_block(splitter(0.2, seed)), rows, bs=64, num_workers=0)
            learn = Learner(dls, small_cnn(dls.c), metrics=accuracy)
            with learn.no_bar(), learn.no_logging():
                learn.fit_one_cycle(3, 0.01)
            scores.append(learn.final_record[-1])
        spread = f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}"
        report(f"Accuracy, {name}", f"{spread} over {len(scores)} seeds")
