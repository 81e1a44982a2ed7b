"""A small table and DataBlock that many tests share."""

import hashlib
import random

import numpy as np
import pandas as pd
import torch
from fastai.vision.all import CategoryBlock, ColReader, DataBlock, ImageBlock, PILImageBW

from fastai_memsafe import SafeRandomSplitter


def table(n=120):
    rng = np.random.default_rng(0)
    words = np.array(["cat", "map", "eye, closed", 'a "dragon"'])
    return pd.DataFrame(
        {
            "key_id": np.arange(n) + 9 * 10**15,
            "word": words[np.arange(n) % 4],
            "tags": [" ".join(rng.choice(list("abcde"), rng.integers(0, 3), replace=False)) for _ in range(n)],
            "score": rng.random(n),
            "is_valid": np.arange(n) % 5 == 0,
        }
    )


def draw(row):
    number = int(row["key_id"]) % 10**6
    return np.random.default_rng(number).integers(0, 60 * (1 + number % 4), (8, 8), dtype=np.uint8)


def jitter(x):
    """Draws from all three generators."""
    return x + torch.rand(()) + np.random.rand() + random.random()


def image_block(**kwargs):
    settings = {"get_x": draw, "get_y": ColReader("word"), "splitter": SafeRandomSplitter(0.2, seed=0), **kwargs}
    return DataBlock((ImageBlock(PILImageBW), CategoryBlock), **settings)


def small_cnn(n_out=4):
    layers = torch.nn
    body = layers.Sequential(layers.Conv2d(1, 4, 3), layers.BatchNorm2d(4), layers.ReLU(), layers.Flatten())
    return layers.Sequential(body, layers.Sequential(layers.Dropout(0.3), layers.Linear(144, n_out)))


def describe(value):
    """Types, shapes and bytes, so that equal descriptions mean identical batches."""
    if isinstance(value, torch.Tensor):
        raw = value.as_subclass(torch.Tensor).contiguous().reshape(-1).view(torch.uint8).numpy()
        return type(value).__name__, str(value.dtype), tuple(value.shape), hashlib.sha1(raw).hexdigest()
    if isinstance(value, dict):
        return {key: describe(part) for key, part in value.items()}
    if isinstance(value, (tuple, list)):
        return type(value).__name__, [describe(part) for part in value]
    return type(value).__name__, value.tobytes() if hasattr(value, "tobytes") else repr(value)


def epoch_of(dl):
    return [describe(batch) for batch in dl]
