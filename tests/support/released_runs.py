"""The scripts that wrote the checkpoints and exports in `formats/`. A change makes a sample another experiment."""

from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from fastai.vision import all as fa

from fastai_memsafe import PeriodicSaveCallback, SharedFrame, safe_dataloaders


def table_learner(model=None, **kwargs):
    rows = pd.DataFrame({"x": np.arange(40) / 40, "y": ["low"] * 20 + ["high"] * 20})
    blocks = (fa.RegressionBlock, fa.CategoryBlock)
    getters = [fa.ColReader(["x", "x"]), fa.ColReader("y")]
    dls = safe_dataloaders(
        fa.DataBlock(blocks, getters=getters, splitter=fa.RandomSplitter()), rows, bs=8, num_workers=0
    )
    return fa.Learner(dls, model or torch.nn.Linear(2, 2), fa.CrossEntropyLossFlat(), **kwargs)


def fine_tune(callback):
    """One frozen epoch and three unfrozen ones, of four steps each. Gives the last layer's weights."""
    fa.set_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout(0.2), torch.nn.Linear(2, 2))
    learn = table_learner(model, splitter=lambda model: [fa.params(model[0]), fa.params(model[2])])
    learn.fine_tune(3, 0.1, cbs=[PeriodicSaveCallback(every_batches=2, keep=1, resume=True), callback])
    return model[2].weight.flatten().tolist()


class LessDropout(fa.Callback):
    def before_epoch(self):
        if self.epoch == 0:
            self.learn.model[2].p = 0.1


def fit_with_callbacks(callback):
    """Three epochs of four steps, with every kind of state that version 2 listed. Gives the last layer's weights."""
    fa.set_seed(0)
    layers = torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2), torch.nn.Dropout(0.5), torch.nn.Linear(2, 2)
    learn = table_learner(torch.nn.Sequential(*layers), opt_func=partial(fa.OptimWrapper, opt=torch.optim.AdamW))
    cbs = [fa.MixUp(), fa.GradientAccumulation(24), fa.ReduceLROnPlateau(min_delta=9), LessDropout(), callback]
    learn.fit(3, 0.1, cbs=[*cbs, PeriodicSaveCallback(every_batches=5, keep=1, resume=True)])
    return layers[3].weight.flatten().tolist()


def fit_on_a_file_with_empty_cells(callback):
    """Two epochs of four steps. Gives the weights."""
    fa.set_seed(0)
    lines = [f"{row / 40},{'low' if row < 20 else 'high'},{'seen' if row % 3 else ''}\n" for row in range(40)]
    Path("rows.csv").write_text("x,y,remark\n" + "".join(lines))
    getters = [fa.ColReader(["x", "x"]), fa.ColReader("y")]
    block = fa.DataBlock((fa.RegressionBlock, fa.CategoryBlock), getters=getters, splitter=fa.RandomSplitter(seed=0))
    dls = safe_dataloaders(block, SharedFrame.from_files("rows.csv"), bs=8, num_workers=0)
    learn = fa.Learner(dls, torch.nn.Linear(2, 2), fa.CrossEntropyLossFlat())
    learn.fit(2, 0.1, cbs=[PeriodicSaveCallback(every_batches=5, keep=1, resume=True), callback])
    return learn.model.weight.flatten().tolist()
