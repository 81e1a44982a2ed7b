"""A small learner, and the scores in a file of its predictions."""

import numpy as np
import pandas as pd
import torch
from doodles import image_block, small_cnn, table
from fastai.vision import all as fa

from fastai_memsafe import safe_dataloaders


def learner(seed=0, rows=None, cbs=None, dl_options=None, **block):
    dls = safe_dataloaders(
        image_block(**block), table() if rows is None else rows, bs=4, num_workers=0, **dl_options or {}
    )
    torch.manual_seed(seed)
    return fa.Learner(dls, small_cnn(), cbs=cbs)


def scores_in(path):
    read = pd.read_parquet if str(path).endswith("parquet") else pd.read_csv
    return read(path).drop(columns="key_id", errors="ignore").to_numpy(np.float32)
