"""The scripts that wrote the checkpoints and exports in `formats/`. A change makes a sample another experiment."""

import numpy as np
import pandas as pd
import torch
from fastai.vision import all as fa

from fastai_memsafe import PeriodicSaveCallback, safe_dataloaders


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
