"""One small experiment with many settings, every change to it, and what a resume must make of each."""

from __future__ import annotations

import io
import os
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.vision import all as fa
from torch import nn

from fastai_memsafe import PeriodicSaveCallback, RAMTrackerCallback, SafeRandomSplitter, safe_dataloaders
from fastai_memsafe.core.checkpoint.saver import CLOSING_STEPS

Settings = Mapping[str, Any]
SAVED_AT, KILLED_AT = 2, 3


class Scale(nn.Module):
    def __init__(self, by: float) -> None:
        super().__init__()
        self.factor = by

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.factor


class Penalty(fa.Callback):
    def __init__(self, strength: float) -> None:
        self.size = strength

    def after_loss(self) -> None:
        self.learn.loss_grad += self.size * self.pred.square().mean()


class Steps(fa.Callback):
    """Counts the training steps, and fails after `limit` of them."""

    def __init__(self, limit: int | None) -> None:
        self.limit, self.count = limit, 0

    def identity(self) -> dict[str, str]:
        return {}

    def before_batch(self) -> None:
        if self.training and self.count == self.limit:
            raise InterruptedError("killed")
        self.count += self.training


def smoothed_by(amount: float) -> Any:
    return lambda scores, labels: nn.functional.cross_entropy(scores, labels, label_smoothing=amount)


def drawn(row: Any) -> np.ndarray:
    return np.random.default_rng(int(row["key"])).integers(0, 256, (12, 12), dtype=np.uint8)


def inverted(row: Any) -> np.ndarray:
    return 255 - drawn(row)


def with_cell(column: str, value: Any) -> Any:
    return lambda rows: rows.assign(**{column: rows[column].mask(rows.index == 17, value)})


# The first value of each setting is the usual one. Any other is a change of that kind.
HARD: dict[str, list[Any]] = {
    "dropout": [0.1, 0.6],
    "activation": [nn.ReLU, nn.GELU, nn.LeakyReLU, partial(nn.LeakyReLU, 0.3)],
    "width": [4, 6],
    "stride": [1, 2],
    "padding_mode": ["zeros", "reflect"],
    "bias": [True, False],
    "norm": [nn.BatchNorm2d, partial(nn.BatchNorm2d, momentum=0.3), partial(nn.BatchNorm2d, eps=0.01), nn.Identity],
    "pool": [nn.AdaptiveAvgPool2d, nn.AdaptiveMaxPool2d],
    "scale": [1.0, 2.0],
    "frozen": [False, True],
    "loss": [
        fa.CrossEntropyLossFlat,
        partial(fa.CrossEntropyLossFlat, label_smoothing=0.2),
        partial(fa.CrossEntropyLossFlat, weight=torch.tensor([1.0, 9.0, 1.0])),
        partial(fa.CrossEntropyLossFlat, weight=torch.tensor([1.0, 2.0, 1.0])),
        partial(fa.CrossEntropyLossFlat, reduction="sum"),
        fa.FocalLossFlat,
        partial(fa.FocalLossFlat, gamma=5),
        fa.LabelSmoothingCrossEntropy,
        partial(fa.LabelSmoothingCrossEntropy, eps=0.3),
        nn.CrossEntropyLoss,
        partial(nn.CrossEntropyLoss, torch.tensor([1.0, 9.0, 1.0])),
        partial(smoothed_by, 0.1),
        partial(smoothed_by, 0.2),
    ],
    "optimizer": [
        fa.Adam,
        partial(fa.Adam, eps=1e-2),
        partial(fa.Adam, sqr_mom=0.9),
        partial(fa.Adam, decouple_wd=False),
        partial(fa.SGD, mom=0.9),
        fa.ranger,
        partial(fa.ranger, k=3),
        partial(fa.OptimWrapper, opt=torch.optim.AdamW),
        partial(fa.OptimWrapper, opt=torch.optim.AdamW, amsgrad=True),
    ],
    "wd": [0.01, 0.1],
    "wd_bn_bias": [False, True],
    "moms": [(0.95, 0.85, 0.95), (0.8, 0.7, 0.8)],
    "lr": [0.01, 0.001, slice(0.001, 0.01)],
    "pct_start": [0.25, 0.5],
    "epochs": [2, 3],
    "bs": [8, 4],
    "epoch_size": [24, 32],
    "shuffle": [True, False],
    "balance_by": [None, "word"],
    "rows": [
        lambda rows: rows,
        with_cell("word", "cat"),
        with_cell("key", 999),
        lambda rows: rows.sample(frac=1, random_state=0),
        lambda rows: rows.head(37),
    ],
    "label": ["word", "other"],
    "split_seed": [0, 1],
    "valid_pct": [0.2, 0.3],
}
SOFT: dict[str, list[Any]] = {
    "get_x": [drawn, inverted],
    "item_tfms": [
        partial(fa.Resize, 8),
        partial(fa.Resize, 10),
        partial(fa.Resize, 8, method="pad"),
        partial(fa.RandomResizedCrop, 8),
        partial(fa.RandomResizedCrop, 8, min_scale=0.7),
    ],
    "batch_tfms": [
        list,
        fa.Flip,
        fa.Rotate,
        partial(fa.Rotate, max_deg=40),
        fa.Normalize,
        partial(fa.Normalize.from_stats, [0.5], [0.2], cuda=False),
        partial(fa.Normalize.from_stats, [0.4], [0.2], cuda=False),
        fa.aug_transforms,
        partial(fa.aug_transforms, max_lighting=0.4),
    ],
    "callback": [
        list,
        fa.GradientClip,
        partial(fa.GradientClip, 0.1),
        partial(fa.GradientAccumulation, 16),
        partial(Penalty, 0.1),
        partial(Penalty, 0.5),
    ],
    "seed": [0, 1],
    "loader_seed": [None, 5],
    "starting_bias": [0.0, 1.0],
}
NONE: dict[str, list[Any]] = {
    "workers": [0, 1],
    "val_bs": [8, 4],
    "every_batches": [SAVED_AT, 5],
    "keep": [3, 1],
    "watcher": [list, fa.CSVLogger, partial(RAMTrackerCallback, fname=None), fa.ProgressCallback],
    "metrics": [None, fa.accuracy],
    "root": ["/scratch/job-1", "/kaggle/input/doodles"],
}
KINDS = {"hard": HARD, "soft": SOFT, "none": NONE}
VALUES = {**HARD, **SOFT, **NONE}


def changes() -> list[tuple[str, str, int, int]]:
    """The kind and name of a setting, and the numbers of two values that follow each other."""
    named = [(kind, name, values) for kind, settings in KINDS.items() for name, values in settings.items()]
    return [(kind, name, number - 1, number) for kind, name, values in named for number in range(1, len(values))]


def _model(given: Settings) -> nn.Module:
    width = given["width"]
    convolution = nn.Conv2d(1, width, 3, given["stride"], 1, bias=given["bias"], padding_mode=given["padding_mode"])
    body = nn.Sequential(convolution, given["norm"](width), given["activation"](), given["pool"](1), nn.Flatten())
    head = nn.Sequential(nn.Dropout(given["dropout"]), nn.Linear(width, 3), Scale(given["scale"]))
    nn.init.constant_(head[1].bias, given["starting_bias"])
    return nn.Sequential(body, head)


def _loaders(given: Settings) -> Any:
    keys, words = np.arange(40), np.array(["cat", "eye", "map"])
    files = [f"{given['root']}/{words[key % 3]}/{key}.png" for key in keys]
    rows = pd.DataFrame({"key": keys, "word": words[keys % 3], "other": words[keys // 2 % 3], "file": files})
    block = fa.DataBlock(
        (fa.ImageBlock(fa.PILImageBW), fa.CategoryBlock),
        getters=[given["get_x"], fa.ColReader(given["label"])],
        splitter=SafeRandomSplitter(given["valid_pct"], seed=given["split_seed"]),
        item_tfms=given["item_tfms"](),
        batch_tfms=given["batch_tfms"](),
    )
    options = {name: given[name] for name in ("bs", "val_bs", "epoch_size", "shuffle", "balance_by")}
    return safe_dataloaders(
        block, given["rows"](rows), num_workers=given["workers"], seed=given["loader_seed"], **options
    )


def _fit(given: Settings, folder: Path, steps: Steps, allow_changes: bool) -> None:
    dls = _loaders(given)
    groups = lambda model: [fa.params(part) for part in model]  # noqa: E731
    options = {name: given[name] for name in ("wd", "wd_bn_bias", "moms", "metrics")}
    learn = fa.Learner(dls, _model(given), given["loss"](), given["optimizer"], splitter=groups, path=folder, **options)
    learn.remove_cb(fa.ProgressCallback)
    if given["frozen"]:
        learn.freeze()
    saver = PeriodicSaveCallback(given["every_batches"], keep=given["keep"], resume=True, allow_changes=allow_changes)
    callbacks = [saver, steps, *fa.L(given["callback"]()), *fa.L(given["watcher"]())]
    learn.fit_one_cycle(given["epochs"], given["lr"], pct_start=given["pct_start"], cbs=callbacks)


def run(folder: Path, chosen: Mapping[str, int], kill: bool = False, seeded: bool = True, allow: bool = False) -> str:
    """Run the experiment with the `chosen` number for each setting's value, and say what became of the checkpoint."""
    given = {name: values[chosen.get(name, 0)] for name, values in VALUES.items()}
    fa.set_seed(given["seed"] if seeded else 2**40 + int.from_bytes(os.urandom(7), "big"))
    folder.mkdir(parents=True, exist_ok=True)
    steps = Steps(KILLED_AT if kill else None)
    with redirect_stdout(io.StringIO()) as said, suppress(InterruptedError):
        try:
            _fit(given, folder, steps, allow)
        except ValueError as error:
            if "is not this one" not in str(error):
                raise
            return "refused"
    every_step = given["epochs"] * given["epoch_size"] // given["bs"]
    rest = every_step - SAVED_AT * (8 // given["bs"] if allow else 1)
    repeated = min(
        CLOSING_STEPS, every_step // given["epochs"]
    )  # Of a finished fit, before it is loaded or trained afresh
    outcomes = dict.fromkeys(range(every_step, every_step + repeated + 1), "afresh") | {rest: "resumed"}
    outcome = (
        "loaded" if "has already finished" in said.getvalue() else outcomes.get(steps.count, f"{steps.count} steps")
    )
    return f"{outcome} with changes" if "Going on with these changes" in said.getvalue() else outcome


def expected(kind: str, is_finished: bool) -> set[str]:
    """The outcomes that the table allows. A soft change is refused if the items or the repeated steps show it."""
    if is_finished:
        return {"loaded" if kind == "none" else "afresh"}
    return {"hard": {"refused"}, "soft": {"resumed with changes", "refused"}, "none": {"resumed"}}[kind]
