"""RAM while predictions are written and interpreted, against `tta` and `ClassificationInterpretation`."""

from __future__ import annotations

from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.vision.all import CategoryBlock, ClassificationInterpretation, ColReader, DataBlock, F1Score, Learner

from benchmarks.support.measure import mark, report, watch, workspace
from benchmarks.support.rows import CLASSES
from fastai_memsafe import SafeInterpretation, SharedFrame, safe_dataloaders, write_preds

WIDE = 10_000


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


def stock(n: int) -> None:
    mark("imported")
    learn = learner(CLASSES, DataBlock.dataloaders, bs=1024, num_workers=0)
    learn.tta(dl=learn.dls.test_dl(table(n // 100, CLASSES)), n=4)
    mark(f"Learner.tta(n=4), {n // 100:,} rows")
    interpret(ClassificationInterpretation, learn, table(n // 1000, CLASSES))


def report_stages(function: str, argument: Any, limit_mb: int | None) -> None:
    """The stages share a process, so each peak includes whatever the earlier ones left behind."""
    marks, readings = watch(__name__, function, argument, every=0.02)
    for start, end in pairwise(marks.values()):
        peak = max(r["extra"] for r in [end, *readings] if start["time"] <= r["time"] <= end["time"])
        target = (f"at most {limit_mb} MB", peak <= limit_mb) if limit_mb else ()
        report(f"Peak extra RAM, {end['name']}", f"{peak:,.0f} MB, in {end['time'] - start['time']:.0f} s", *target)


def main(quick: bool = False) -> None:
    n = 50_000 if quick else 1_000_000
    with workspace(n * 2000 / 2**30) as folder:
        SharedFrame(table(n, CLASSES)).save(folder / "rows")
        report_stages("ours", str(folder), 100)
        report_stages("ours_wide", str(folder), 100)
        report_stages("stock", n, None)
