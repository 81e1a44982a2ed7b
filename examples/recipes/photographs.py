"""Classify a folder of JPEG photographs, see what the model gets wrong, and write a submission.

The photographs here are cut from the two that scikit-learn ships. With your own, `vision_learner(dls, resnet18)` at 224
pixels is the usual model.
"""

from pathlib import Path

import numpy as np
import pandas as pd
from fastai.vision.all import Flip, Learner, RandomResizedCrop, SimpleCNN, accuracy, get_image_files, set_seed
from PIL import Image
from sklearn.datasets import load_sample_image

from fastai_memsafe import PeriodicSaveCallback, SafeImageDataLoaders, SafeInterpretation, write_preds

rng = np.random.default_rng(0)
for label, name in {"temple": "china.jpg", "flower": "flower.jpg"}.items():
    photograph = Image.fromarray(load_sample_image(name))
    for number in range(25):
        left, top = rng.integers(0, 400), rng.integers(0, 240)
        path = Path("photos", "train", label) if number < 20 else Path("photos", "test")
        path.mkdir(parents=True, exist_ok=True)
        photograph.crop((left, top, left + 240, top + 180)).save(path / f"{label}_{number}.jpg")

set_seed(0)
dls = SafeImageDataLoaders.from_folder(
    "photos/train",
    valid_pct=0.25,
    seed=0,
    bs=6,
    item_tfms=RandomResizedCrop(32, min_scale=0.5),
    batch_tfms=Flip(),
    num_workers=0,  # With a real folder, leave this out.
    fast_images=True,  # Decodes these files at a quarter of their size
)
learn = Learner(dls, SimpleCNN((3, 8, dls.c), bn=False), metrics=accuracy, path=".")
learn.fit_one_cycle(3, 0.1, cbs=PeriodicSaveCallback(resume=True))

interp = SafeInterpretation.from_learner(learn)
print(pd.DataFrame(interp.confusion_matrix(), index=dls.vocab, columns=dls.vocab))
print("The hardest photographs:", *interp.top_losses(3, items=True)[2])

test_dl = dls.test_dl(get_image_files("photos/test"))
write_preds(learn, test_dl, "submission.csv", top_k=1, id_col=lambda path: path.stem, tta=2, resume=True)
print(pd.read_csv("submission.csv").head())
