"""Find the ships in pictures. The training masks come as run lengths, and the submission gives its masks that way too.

A mask exists only while its batch does. The script draws its own pictures. With your own, `unet_learner(dls, resnet34)`
is the usual model.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from fastai.vision.all import ColReader, ConvLayer, DataBlock, Dice, ImageBlock, Learner, MaskBlock, nn, set_seed
from PIL import Image

from fastai_memsafe import PeriodicSaveCallback, SafeFoldSplitter, SharedFrame, safe_dataloaders, write_preds

HEIGHT, WIDTH = 16, 24


def run_lengths(mask):
    """Kaggle's form: each run's start and length, with the pixels counted from 1, down each column in turn."""
    edges = np.flatnonzero(np.diff(mask.flatten(order="F"), prepend=0, append=0)) + 1
    edges[1::2] -= edges[::2]
    return " ".join(map(str, edges))


def mask_of(row):
    pixels = np.zeros(HEIGHT * WIDTH, np.uint8)
    if row.has_ship:
        for start, length in np.array(row.rle.split(), int).reshape(-1, 2):
            pixels[start - 1 : start - 1 + length] = 1
    return pixels.reshape((HEIGHT, WIDTH), order="F")


def draw(number):
    chance, mask = np.random.default_rng(number), np.zeros((HEIGHT, WIDTH), np.uint8)
    top, left = chance.integers(0, (HEIGHT - 2, WIDTH - 2))
    mask[top : top + 5, left : left + 9] = number % 4 > 0  # One picture in four has no ship.
    pixels = chance.integers(0, 150, (HEIGHT, WIDTH, 3), np.uint8) + 100 * mask[..., None]
    Image.fromarray(pixels).save(f"images/{number}.png")
    return {"image_id": f"{number}.png", "rle": run_lengths(mask)}


Path("images").mkdir(exist_ok=True)
pd.DataFrame(map(draw, range(40))).to_csv("train.csv", index=False)
pd.DataFrame(map(draw, range(40, 48))).drop(columns="rle").to_csv("test.csv", index=False)

set_seed(0)
rows = SharedFrame.from_files("train.csv").assign_by_block(has_ship=lambda df: df.rle.notna())
dblock = DataBlock(
    (ImageBlock, MaskBlock(["sea", "ship"])),
    get_x=ColReader("image_id", pref="images/"),
    get_y=mask_of,
    splitter=SafeFoldSplitter(0, stratify="has_ship"),
)
dls = safe_dataloaders(dblock, rows, bs=4, num_workers=0)
learn = Learner(dls, nn.Sequential(ConvLayer(3, 8), nn.Conv2d(8, 2, 1)), metrics=Dice())
learn.fit_one_cycle(3, 0.1, cbs=PeriodicSaveCallback(fname="ships", resume=True))


def decode(scores):
    return {"rle": [run_lengths(mask) for mask in scores.argmax(1).numpy()]}


test_dl = dls.test_dl(SharedFrame.from_files("test.csv"))
write_preds(learn, test_dl, "submission.csv", id_col="image_id", decode=decode)
print(pd.read_csv("submission.csv").head())
