"""The DataBlock and model that the benchmarks share."""

from __future__ import annotations

from typing import Any

import pandas as pd
import torch
from fastai.vision.all import CategoryBlock, ColReader, DataBlock, RandomSplitter, TransformBlock

from benchmarks.support.measure import ROOT
from benchmarks.support.rows import CLASSES
from fastai_memsafe import SafeRandomSplitter, SharedFrame, safe_dataloaders

REAL_DATA = ROOT.parent / "shared" / "data"


def light(strokes: str) -> torch.Tensor:
    """The light transform: a stroke string to a tensor with one element."""
    return torch.tensor([len(strokes) / 1000])


def light_block(splitter: Any) -> DataBlock:
    blocks = (TransformBlock(light), CategoryBlock)
    return DataBlock(blocks, get_x=ColReader("drawing"), get_y=ColReader("word"), splitter=splitter)


def our_loaders(rows: Any, valid_pct: float = 0.01, **kwargs: Any) -> Any:
    return safe_dataloaders(light_block(SafeRandomSplitter(valid_pct, seed=0)), rows, **{"bs": 256, **kwargs})


def stock_loaders(df: pd.DataFrame, valid_pct: float = 0.01, **kwargs: Any) -> Any:
    return light_block(RandomSplitter(valid_pct, seed=0)).dataloaders(df, **{"bs": 256, **kwargs})


def tiny_model() -> torch.nn.Module:
    return torch.nn.Linear(1, CLASSES)


def real_queries() -> SharedFrame | None:
    file = REAL_DATA / "banking77" / "train.csv"
    if not file.is_file():
        print(f"Skipping the real queries: put BANKING77's training file at {file}.")
        return None
    return SharedFrame.from_files(file)


def real_drawings() -> SharedFrame | None:
    folder = REAL_DATA / "quickdraw"
    if not folder.is_dir():
        print(f"Skipping the real drawings: put Quick, Draw! ndjson files in {folder}.")
        return None
    return SharedFrame.from_files(folder / "*.ndjson", columns=["drawing", "word"])
