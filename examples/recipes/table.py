"""From a Parquet file of taxi trips to a submission. Kill it and start it again, and it goes on where it was."""

import numpy as np
import pandas as pd
from fastai.tabular.all import Categorify, FillMissing, Normalize, accuracy, tabular_learner

from fastai_memsafe import PeriodicSaveCallback, SafeTabularDataLoaders, SharedFrame, write_preds

# Stand-ins for your own files
chance, n = np.random.default_rng(0), 4000
trips = pd.DataFrame({"id": range(n), "zone": chance.integers(1, 40, n), "km": chance.exponential(4, n)})
trips["paid"] = chance.choice(["card", "cash"], n)
trips["tipped"] = np.where((trips["paid"] == "card") & (trips["km"] > 2), "yes", "no")
trips.loc[::50, "km"] = np.nan
trips[:3500].to_parquet("train.parquet")
trips[3500:].drop(columns="tipped").to_parquet("test.parquet")

dls = SafeTabularDataLoaders.from_df(
    SharedFrame.from_files("train.parquet"),
    procs=[Categorify, FillMissing, Normalize],
    cat_names=["zone", "paid"],
    cont_names=["km"],
    y_names="tipped",
    bs=128,
    epoch_size=2560,
)
learn = tabular_learner(dls, layers=[32], metrics=accuracy)
learn.fit_one_cycle(2, 0.05, cbs=PeriodicSaveCallback(fname="tips", resume=True))

test_dl = dls.test_dl(SharedFrame.from_files("test.parquet"))
write_preds(learn, test_dl, "submission.csv", top_k=1, id_col="id")
print(f"Accuracy: {learn.validate()[1]:.3f}")
print(pd.read_csv("submission.csv").head())
