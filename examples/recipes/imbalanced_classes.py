"""One row in fifty is of the rare class. How many of those do shuffled, balanced and hard-mined epochs find?"""

import numpy as np
import pandas as pd
import torch
from fastai.basics import CategoryBlock, ColReader, DataBlock, Learner, TransformBlock, set_seed
from fastai.metrics import Precision, Recall

from fastai_memsafe import HardMiningCallback, SafeFoldSplitter, SharedFrame, safe_dataloaders

generator = np.random.default_rng(0)
is_rare = generator.random(6000) < 0.02
a, b = generator.normal(size=(2, 6000)) + 2 * is_rare
rows = SharedFrame(pd.DataFrame({"a": a, "b": b, "kind": np.where(is_rare, "rare", "common")}))


def features(row):
    return torch.tensor([row.a, row.b], dtype=torch.float32)


dblock = DataBlock(
    (TransformBlock, CategoryBlock),
    get_x=features,
    get_y=ColReader("kind"),
    splitter=SafeFoldSplitter(0, stratify="kind"),
)

for name, choice, cbs in [
    ("Shuffled", {}, []),
    ("Balanced", {"balance_by": "kind"}, []),
    ("Hard-mined", {}, [HardMiningCallback()]),
]:
    set_seed(0)
    dls = safe_dataloaders(dblock, rows, bs=128, num_workers=0, **choice)
    learn = Learner(dls, torch.nn.Linear(2, 2), metrics=[Recall(), Precision()])
    with learn.no_bar(), learn.no_logging():
        learn.fit(3, 0.1, cbs=cbs)
    recall, precision = learn.final_record[-2:]
    print(f"{name}: finds {recall:.0%} of the rare rows, and {precision:.0%} of its alarms are right")
