"""The scripts that wrote `formats/tables-v2`, whose rows are split or read in another way today.

Each trains two epochs, and gives its first weights. A change makes a sample another experiment.
"""

from pathlib import Path

import pandas as pd
import torch
from fastai.collab import collab_learner
from fastai.tabular import all as fa

from fastai_memsafe import (
    Checkpointer,
    PeriodicSaveCallback,
    SafeCollabDataLoaders,
    SafeDL,
    SafeTabularDataLoaders,
    SharedFrame,
    safe_dataloaders,
)


def read(**options):
    lines = [f"{n * n % 37},{n % 3},{n / 40},{n % 7 / 7},{['', 'seen', 'new'][n % 3]},\n" for n in range(40)]
    Path("rows.csv").write_text("user,item,y,x,remark,blank\n" + "".join(lines))
    fa.set_seed(0)
    return SharedFrame.from_files("rows.csv", **options)


def trained(learn, watcher, **options):
    learn.fit(2, 0.1, cbs=[PeriodicSaveCallback(every_batches=2, keep=1, **options), watcher])
    return next(learn.model.parameters()).flatten()[-4:].tolist()


def rare_ids_learner(layers=(2,)):
    dls = SafeTabularDataLoaders.from_df(
        read().to_pandas()[["user", "x", "y"]],
        procs=[fa.Categorify, fa.Normalize],
        cat_names=["user"],
        y_names="y",
        bs=8,
    )
    return fa.tabular_learner(dls, layers=list(layers))


def rare_ids(watcher, **options):
    return trained(rare_ids_learner(), watcher, **options)


def ratings(watcher, **options):
    return trained(collab_learner(SafeCollabDataLoaders.from_df(read(), bs=8), n_factors=2), watcher, **options)


def empty_category(watcher, **options):
    columns = {"cat_names": ["remark"], "cont_names": ["x"], "y_names": "y"}
    dls = SafeTabularDataLoaders.from_df(read().iloc[2:], procs=[fa.Categorify], **columns, valid_idx=range(6), bs=8)
    return trained(fa.tabular_learner(dls, layers=[2]), watcher, **options)


def ordered_category(watcher, **options):
    rows = read().to_pandas()[["item", "x", "y"]]
    sizes = pd.Categorical.from_codes(rows["item"], ["small", "medium", "large"], ordered=True)
    rows.assign(item=sizes).to_parquet("rows.parquet")
    columns = {"cat_names": ["item"], "y_names": "y", "valid_idx": range(8)}
    dls = SafeTabularDataLoaders.from_df(SharedFrame.from_files("rows.parquet"), procs=[fa.Categorify], **columns, bs=8)
    return trained(fa.tabular_learner(dls, layers=[2]), watcher, **options)


def features(row):
    return [row["x"], len(str(row["remark"]))]


def block_learner(rows):
    blocks = fa.RegressionBlock, fa.RegressionBlock
    block = fa.DataBlock(blocks, get_x=features, get_y=fa.ColReader("y"), splitter=fa.RandomSplitter(seed=0))
    return fa.Learner(safe_dataloaders(block, rows, bs=7, num_workers=0), torch.nn.Linear(2, 1), fa.MSELossFlat())


def part_of_a_frame(watcher, **options):
    rows = read()
    return trained(block_learner(rows[rows["y"] > 0.05].assign(half=0.5).sample(frac=1)), watcher, **options)


def filtered(watcher, upgrade=lambda rows: rows, **options):
    rows = upgrade(read(columns=["x", "y", "remark"]))
    return trained(block_learner(rows[rows["remark"] != ""]), watcher, **options)


class Rows:
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows.iloc[index]
        return torch.tensor(features(row)).float(), torch.tensor([row["y"]]).float()


def plain_loop(watcher):
    dl, model = SafeDL(Rows(read().head(32)), 8, shuffle=True, num_workers=0), torch.nn.Linear(2, 1)
    opt = torch.optim.SGD(model.parameters(), 0.01)
    with Checkpointer("models/checkpoint", {"model": model, "opt": opt, "train": dl}, 2, keep=1) as checkpointer:
        for _ in checkpointer.epochs(2):
            for x, y in dl:
                opt.zero_grad()
                torch.nn.functional.mse_loss(model(x), y).backward()
                opt.step()
                watcher.after_step()
                checkpointer.step()
    return model.weight.flatten().tolist()
