"""Train on pictures in a zip archive, and then in a Hugging Face dataset, without unpacking either.

Both become a frame with each picture's bytes, which `ImageBlock` reads as it does a path. It needs
`pip install datasets`, and draws its own pictures. For real ones, start from `datasets.load_dataset(...)`.
"""

import io
import zipfile

import datasets
import numpy as np
from fastai.vision.all import CategoryBlock, ColReader, DataBlock, ImageBlock, Learner, Resize, accuracy, nn, set_seed
from PIL import Image

from fastai_memsafe import SharedFrame, safe_dataloaders

COLOURS = ["red", "green", "blue"]


def picture(number):
    pixels = np.random.default_rng(number).integers(0, 150, (24, 32, 3), dtype=np.uint8)
    pixels[..., number % 3] += 100
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()


def train(source, get_x, get_y):
    dblock = DataBlock((ImageBlock, CategoryBlock), get_x=get_x, get_y=get_y, item_tfms=Resize(16))
    dls = safe_dataloaders(dblock, source, bs=6, num_workers=0)
    learn = Learner(dls, nn.Sequential(nn.Flatten(), nn.Linear(3 * 16 * 16, dls.c)), metrics=accuracy)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(2, 0.01)
        return f"classes {list(dls.vocab)}, accuracy {learn.validate()[1]:.2f}"


set_seed(0)
with zipfile.ZipFile("train.zip", "w") as archive:
    archive.writestr("train/README.txt", "One folder for each class")
    for number in range(45):
        archive.writestr(f"train/{COLOURS[number % 3]}/{number}.jpg", picture(number))

files = SharedFrame.from_archives("train.zip", cache="packed")  # A later run opens the cache at once.
pictures = files[files["name"].str.endswith(".jpg")]
pictures = pictures.assign(colour=lambda df: df["name"].str.split("/").str[-2])
print("From the archive:", train(pictures, ColReader("data"), ColReader("colour")))

dataset = datasets.Dataset.from_dict(
    {"image": [picture(number) for number in range(45)], "label": [number % 3 for number in range(45)]},
    datasets.Features({"image": datasets.Image(), "label": datasets.ClassLabel(names=COLOURS)}),
)
names = dataset.features["label"].names  # A row holds its label's number.
print("From Hugging Face:", train(dataset, ColReader("image"), lambda row: names[row["label"]]))
