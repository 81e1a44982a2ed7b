"""Train five stratified folds, write a prediction for every training row, and average the five for a submission.

Each row's prediction comes from the model that did not train on it, so their accuracy is a fair estimate of the
submission's. The script makes up its own train.csv and test.csv.
"""

import numpy as np
import pandas as pd
import torch
from fastai.vision.all import CategoryBlock, ColReader, DataBlock, Learner, TransformBlock, set_seed

from fastai_memsafe import SafeFoldSplitter, SharedFrame, safe_dataloaders, write_preds

WORDS = ["square", "tall", "wide"]


def write_files():
    width, height = np.random.default_rng(0).random((2, 250))
    words = np.select([width > height + 0.1, height > width + 0.1], ["wide", "tall"], "square")
    shapes = pd.DataFrame({"key_id": range(250), "width": width, "height": height, "word": words})
    shapes[:200].to_csv("train.csv", index=False)
    shapes[200:].drop(columns="word").to_csv("test.csv", index=False)


def measures(row):
    return torch.tensor([row.width, row.height], dtype=torch.float32)


write_files()
set_seed(0)
train, test = SharedFrame.from_files("train.csv"), SharedFrame.from_files("test.csv")

learners = []
for fold in range(5):
    dblock = DataBlock(
        (TransformBlock, CategoryBlock(vocab=WORDS)),  # The same classes in every fold
        get_x=measures,
        get_y=ColReader("word"),
        splitter=SafeFoldSplitter(fold, n_folds=5, stratify="word"),
    )
    learn = Learner(safe_dataloaders(dblock, train, bs=20, num_workers=0), torch.nn.Linear(2, len(WORDS)))
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(2, 1.5)
    write_preds(learn, learn.dls.valid, f"out_of_fold_{fold}.csv", top_k=1, id_col="key_id")
    learners.append(learn)

guesses = pd.concat(pd.read_csv(f"out_of_fold_{fold}.csv", index_col="key_id") for fold in range(5))
is_right = guesses["word"].loc[train["key_id"]].to_numpy() == train["word"].to_numpy()
print(f"Out-of-fold accuracy on {len(guesses):,} rows: {is_right.mean():.2f}")

write_preds(learners, learners[0].dls.test_dl(test), "submission.csv", top_k=1, id_col="key_id")
print(pd.read_csv("submission.csv").head())
