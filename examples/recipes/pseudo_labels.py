"""Let a first model label the test rows that it is sure of, and train a second on those too.

Pseudo-labels can spoil validation in two ways: by being in it, and by coming from a model that trained on it. So the
validation rows are marked once, before any are added, and serve both models. With five folds, do all of this for each
fold: labels from the five models' average would leak. The script makes up its own train.csv and test.csv.
"""

import numpy as np
import pandas as pd
import torch
from fastai.basics import CategoryBlock, ColReader, DataBlock, Learner, TransformBlock, accuracy, set_seed

from fastai_memsafe import (
    PeriodicSaveCallback,
    SafeColSplitter,
    SafeFoldSplitter,
    SharedFrame,
    safe_dataloaders,
    write_preds,
)

KINDS = np.array(["ash", "elm", "oak"])


def write_files():
    chance = np.random.default_rng(0)
    kind = chance.integers(0, 3, 500)
    length, width = chance.normal(size=(2, 500)) + 3 * np.stack([kind == 1, kind == 2])
    leaves = pd.DataFrame({"id": range(500), "length": length, "width": width, "kind": KINDS[kind]})
    leaves[:150].to_csv("train.csv", index=False)
    leaves[150:].drop(columns="kind").to_csv("test.csv", index=False)


def measures(row):
    return torch.tensor([row.length, row.width], dtype=torch.float32)


def trained(name, rows):
    set_seed(0)
    blocks = TransformBlock, CategoryBlock(vocab=KINDS)
    dblock = DataBlock(blocks, get_x=measures, get_y=ColReader("kind"), splitter=SafeColSplitter("is_valid"))
    dls = safe_dataloaders(dblock, rows, bs=32, epoch_size=320, num_workers=0)  # The same steps for both models
    learn = Learner(dls, torch.nn.Linear(2, len(KINDS)), metrics=accuracy)
    learn.fit_one_cycle(1, 0.5, cbs=PeriodicSaveCallback(fname=name, resume=True))
    print(f"The {name} trained on {len(dls.train_ds)} rows, and scores {learn.final_record[-1]:.2f}")
    return learn


def best_guess(scores):
    confidence, best = scores.max(1)
    return {"kind": KINDS[best.numpy()], "confidence": confidence}


write_files()
train, test = SharedFrame.from_files("train.csv"), SharedFrame.from_files("test.csv")
is_valid = np.zeros(len(train), bool)
is_valid[SafeFoldSplitter(0, stratify="kind")(train)[1]] = True
train = train.assign(is_valid=is_valid)
teacher = trained("teacher", train)

guesses = SharedFrame.from_files(write_preds(teacher, teacher.dls.test_dl(test), "guesses.parquet", decode=best_guess))
pseudo = test.assign(kind=guesses["kind"], is_valid=False)[guesses["confidence"] > 0.9]
student = trained("student", SharedFrame.concat([train, pseudo], ignore_index=True))

write_preds(student, student.dls.test_dl(test), "submission.csv", top_k=1, id_col="id")
