"""The share of an epoch in which the GPU waits for its next batch, beside stock fastai. It needs CUDA."""

from __future__ import annotations

import statistics
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from fastai.vision.all import (
    Callback,
    CategoryBlock,
    DataBlock,
    ImageBlock,
    Learner,
    Normalize,
    RandomSplitter,
    imagenet_stats,
    resnet18,
)

from benchmarks.support.measure import report
from fastai_memsafe import safe_dataloaders

PICTURES = np.random.default_rng(0).integers(0, 256, (16, 224, 224, 3), dtype=np.uint8)
WARM_UP_STEPS = 3


class IdleShare(Callback):
    """Marks each training step on the GPU's own clock, which does not make the loop wait for the GPU.

    The time between two steps counts as idle, although it includes the copy and the batch transforms.
    """

    run_valid = False

    def __init__(self) -> None:
        self.marks: list[torch.cuda.Event] = []
        self.shares: list[float] = []
        self.steps: list[float] = []  # Milliseconds, with the time between them

    def _mark(self) -> None:
        self.marks.append(torch.cuda.Event(enable_timing=True))
        self.marks[-1].record()

    before_batch = after_batch = _mark

    def after_train(self) -> None:
        torch.cuda.synchronize()
        spans = [start.elapsed_time(end) for start, end in pairwise(self.marks[2 * WARM_UP_STEPS :])]
        self.shares.append(sum(spans[1::2]) / sum(spans))
        self.steps.append(sum(spans) / len(spans[::2]))
        self.marks.clear()


def _picture(number: int) -> np.ndarray:
    return PICTURES[number % len(PICTURES)]


def _label(number: int) -> int:
    return number % 2


def idle_share(dls: Any, epochs: int) -> tuple[float, float]:
    """With the time of a whole step, which would show work that has only moved into the step."""
    meter = IdleShare()
    learn = Learner(dls, resnet18(num_classes=2), cbs=meter)
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs)
    return statistics.median(meter.shares), statistics.median(meter.steps)


def main(quick: bool = False) -> None:
    if not torch.cuda.is_available():
        print("Skipping the GPU's idle share: there is no CUDA device.")
        return
    items, epochs = list(range(640 if quick else 6400)), 1 if quick else 3
    block = DataBlock(
        (ImageBlock, CategoryBlock),
        get_x=_picture,
        get_y=_label,
        splitter=RandomSplitter(0.02, seed=0),
        batch_tfms=Normalize.from_stats(*imagenet_stats),
    )
    for pin_memory in (False, True):
        options = {"bs": 64, "num_workers": 2, "pin_memory": pin_memory}
        stock, stocks_step = idle_share(block.dataloaders(items, **options), epochs)
        ours, our_step = idle_share(safe_dataloaders(block, items, **options), epochs)
        title = f"GPU idle between ResNet-18 steps, pin_memory={pin_memory}, {torch.cuda.get_device_name()}"
        result = f"{ours:.1%} of {our_step:.1f} ms; stock fastai {stock:.1%} of {stocks_step:.1f} ms"
        report(title, result, "no more than stock", ours <= stock)
