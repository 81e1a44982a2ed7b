"""RAM while predictions are written and interpreted, against `tta` and `ClassificationInterpretation`."""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.vision.all import (
    CategoryBlock,
    ClassificationInterpretation,
    ColReader,
    CrossEntropyLossFlat,
    DataBlock,
    DataLoaders,
    F1Score,
    Learner,
)

from benchmarks.support.measure import mark, report, watch, workspace
from benchmarks.support.rows import CLASSES
from fastai_memsafe import SafeDL, SafeInterpretation, SharedFrame, safe_dataloaders, write_preds

WIDE = 10_000
SIDE = 256


def table(n: int, classes: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    return pd.DataFrame({"key_id": np.arange(n), "x": rng.random(n, np.float32), "word": np.arange(n) % classes})


def learner(classes: int, make: Any = safe_dataloaders, **options: Any) -> Learner:
    """A linear model of one number, so that what is measured is the handling of its scores."""
    blocks = (None, CategoryBlock(vocab=range(classes)))
    dblock = DataBlock(blocks, get_x=ColReader("x"), get_y=ColReader("word"))
    model = torch.nn.Sequential(torch.nn.Unflatten(0, (-1, 1)), AsFloat(), torch.nn.Linear(1, classes))
    return Learner(make(dblock, table(2048, classes), **options), model, metrics=F1Score(average="macro"))


class AsFloat(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x.float()


def interpret(cls: Any, learn: Learner, rows: Any) -> None:
    interp = cls.from_learner(learn, dl=learn.dls.test_dl(rows, with_labels=True))
    assert interp.confusion_matrix().sum() == len(rows) and interp.most_confused() and len(interp.top_losses(9)[0]) == 9
    mark(f"Confusion matrix and top losses, {cls.__name__}, {len(rows):,} rows")


def write(learn: Learner, rows: SharedFrame, path: Path, **options: Any) -> None:
    write_preds(learn, learn.dls.test_dl(rows), path, id_col="key_id", **options).unlink()
    arguments = "".join(f", {name}={value}" for name, value in options.items())
    mark(f"write_preds to {path.name}{arguments}, {len(rows):,} rows of {learn.dls.c:,} classes")


def ours(folder: str) -> None:
    mark("imported")
    rows, learn = SharedFrame.open(Path(folder, "rows")), learner(CLASSES, bs=1024, num_workers=1)
    interpret(SafeInterpretation, learn, rows)
    write(learn, rows, Path(folder, "top3.csv"), top_k=3, tta=4, resume=True)
    write(learn, rows.head(len(rows) // 20), Path(folder, "scores.csv"))
    write(learn, rows.head(len(rows) // 4), Path(folder, "scores.parquet"))


def ours_wide(folder: str) -> None:
    mark("imported")
    rows, learn = SharedFrame.open(Path(folder, "rows")), learner(WIDE, bs=64, num_workers=1)
    for share in (400, 100):
        write(learn, rows.head(len(rows) // share), Path(folder, "scores.parquet"))


class Ships:
    """Grey images, each with one bright box, whose place and size follow from its number."""

    def __init__(self, n: int) -> None:
        self.n = n

    def __len__(self) -> int:
        return self.n

    def __getitem__(self, number: int) -> tuple[torch.Tensor]:
        image, top, left = torch.zeros(1, SIDE, SIDE), number % 101, number % 97
        image[0, top : top + 1 + number % 150, left : left + 40] = 1
        return (image,)


def run_lengths(scores: torch.Tensor) -> dict[str, Any]:
    """Kaggle's form: the start and the length of each run of pixels, down the columns."""
    masks, texts = (scores[:, 1] > 0.5).numpy(), []
    for mask in masks:
        edges = np.flatnonzero(np.diff(mask.T.ravel(), prepend=False, append=False)) + 1
        edges[1::2] -= edges[::2]
        texts.append(" ".join(map(str, edges.tolist())))
    return {"rle": texts}


class Brightness(torch.nn.Module):
    """A logit for each pixel and each of two classes. It needs no working memory, which would be measured too."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([-1.0, 2.0]).reshape(2, 1, 1))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return images * self.weight


def segmenter(n: int) -> Learner:
    dl = SafeDL(Ships(n), bs=16, num_workers=1)
    return Learner(DataLoaders(dl, dl), Brightness(), loss_func=CrossEntropyLossFlat(axis=1))


def ours_masks(folder: str, n: int) -> None:
    mark("imported")
    learn = segmenter(n)
    path = write_preds(learn, learn.dls.valid, Path(folder, "masks.csv"), decode=run_lengths, resume=True)
    mark(f"write_preds to masks.csv, decode=run_lengths, resume=True, {n:,} masks of {SIDE}x{SIDE}")
    areas = [sum(map(int, text.split()[1::2])) for text in pd.read_csv(path)["rle"]]
    assert areas == [40 * (1 + number % 150) for number in range(n)]


def ours_whole_masks(folder: str, n: int) -> None:
    mark("imported")
    learn = segmenter(n)
    write_preds(learn, learn.dls.valid, Path(folder, "masks.parquet")).unlink()
    mark(f"write_preds to masks.parquet, every score of {n:,} masks")


def stock_masks(n: int) -> None:
    mark("imported")
    segmenter(n).get_preds()
    mark(f"get_preds, {n:,} masks")


def stock(n: int) -> None:
    mark("imported")
    learn = learner(CLASSES, DataBlock.dataloaders, bs=1024, num_workers=0)
    learn.tta(dl=learn.dls.test_dl(table(n // 100, CLASSES)), n=4)
    mark(f"Learner.tta(n=4), {n // 100:,} rows")
    interpret(ClassificationInterpretation, learn, table(n // 1000, CLASSES))


def report_stages(function: str, *arguments: Any, limit_mb: int | None = None) -> None:
    """The stages share a process, so each peak includes whatever the earlier ones left behind."""
    marks, readings = watch(__name__, function, *arguments, every=0.02)
    for start, end in pairwise(marks.values()):
        peak = max(r["extra"] for r in [end, *readings] if start["time"] <= r["time"] <= end["time"])
        target = (f"at most {limit_mb} MB", peak <= limit_mb) if limit_mb else ()
        report(f"Peak extra RAM, {end['name']}", f"{peak:,.0f} MB, in {end['time'] - start['time']:.0f} s", *target)


def main(quick: bool = False) -> None:
    n = 50_000 if quick else 1_000_000
    with workspace(n * 2000 / 2**30) as folder:
        SharedFrame(table(n, CLASSES)).save(folder / "rows")
        report_stages("ours", str(folder), limit_mb=100)
        report_stages("ours_wide", str(folder), limit_mb=100)
        report_stages("ours_masks", str(folder), n // 10, limit_mb=150)
        report_stages("ours_whole_masks", str(folder), n // 250, limit_mb=150)
        report_stages("stock", n)
        report_stages("stock_masks", n // 1000)
