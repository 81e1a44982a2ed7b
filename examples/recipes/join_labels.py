"""Join a file of labels to the rows with DuckDB, add a fold, and train on the result.

No step makes a DataFrame of all the rows. It needs `pip install duckdb`, and makes up its own two files.
"""

import duckdb
import numpy as np
import pandas as pd
import torch
from fastai.vision.all import CategoryBlock, ColReader, DataBlock, Learner, TransformBlock, accuracy

from fastai_memsafe import SafeColSplitter, SharedFrame, safe_dataloaders


def write_files(count):
    rng = np.random.default_rng(0)
    shapes = pd.DataFrame({"key_id": rng.permutation(count), "width": rng.random(count), "height": rng.random(count)})
    shapes.to_csv("shapes.csv", index=False)
    labelled = shapes.sample(frac=0.9, random_state=0)  # In another order, and some rows have no label
    words = np.where(labelled.width > labelled.height, "wide", "tall")
    labelled[["key_id"]].assign(word=words).to_csv("labels.csv", index=False)


def measures(row):
    return torch.tensor([row.width, row.height], dtype=torch.float32)


write_files(2000)
shapes = SharedFrame.from_files("shapes.csv")
labels = SharedFrame.from_files("labels.csv")

# DuckDB finds the frames by their names. Without `order by`, the rows may come in another order at each run, and a
# checkpoint would not fit them.
rows = SharedFrame(duckdb.sql("select * from shapes join labels using (key_id) order by key_id"))
rows = rows.assign(fold=lambda df: df.key_id % 5)
print(rows)

dblock = DataBlock(
    (TransformBlock, CategoryBlock), get_x=measures, get_y=ColReader("word"), splitter=SafeColSplitter("fold", on=0)
)
learn = Learner(safe_dataloaders(dblock, rows, bs=64, num_workers=1), torch.nn.Linear(2, 2), metrics=accuracy)
learn.fit_one_cycle(3, 0.2)
print(f"{len(rows):,} of {len(shapes):,} rows have a label. Accuracy on fold 0: {learn.validate()[1]:.2f}")
