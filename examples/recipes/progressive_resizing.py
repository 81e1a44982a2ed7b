"""Train one model on larger and larger images. Kill it at any point and run it again: it goes on at the right size."""

import numpy as np
import pandas as pd
from fastai.vision.all import (
    CategoryBlock,
    ColReader,
    DataBlock,
    Flatten,
    ImageBlock,
    Learner,
    PILImageBW,
    Resize,
    accuracy,
    nn,
    set_seed,
)

from fastai_memsafe import PeriodicSaveCallback, SafeRandomSplitter, SharedFrame, safe_dataloaders


def draw(row):
    """Noisy stripes, across or down."""
    stripes = np.tile(np.arange(32) // 8 % 2 * 150, (32, 1))
    noise = np.random.default_rng(row["key"]).integers(0, 100, (32, 32))
    return (noise + (stripes if row["stripes"] == "down" else stripes.T)).astype(np.uint8)


def loaders(size):
    block = DataBlock(
        (ImageBlock(PILImageBW), CategoryBlock),
        get_x=draw,
        get_y=ColReader("stripes"),
        splitter=SafeRandomSplitter(seed=0),  # The same rows are held out at every size.
        item_tfms=Resize(size),
    )
    return safe_dataloaders(block, rows, bs=8, num_workers=0)


set_seed(0)
rows = SharedFrame(pd.DataFrame({"key": range(60), "stripes": ["across", "down"] * 30}))
model = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.AdaptiveMaxPool2d(1), Flatten(), nn.Linear(8, 2))

for size in (8, 16, 32):
    # Each round has checkpoints of its own, under one name. A finished round is loaded, not trained again.
    learn = Learner(loaders(size), model, metrics=accuracy)
    learn.fit_one_cycle(1, 0.1, cbs=PeriodicSaveCallback(every_batches=4, fname="resizing", resume=True))
    print(f"Accuracy at {size} px: {learn.final_record[-1]:.2f}")
