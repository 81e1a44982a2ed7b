"""A job for a machine that may be taken away at any moment. All that it must keep goes to a bucket.

    python preemptible.py s3://bucket/run

Have each new machine run that same line. On SIGTERM the job saves and ends. Killed without that notice, it loses the
work since its last save. It needs `pip install s3fs` and your usual AWS keys, and makes up its own rows.
"""

import argparse

import fsspec
import numpy as np
import pandas as pd
from fastai.tabular.all import Categorify, Normalize, mae, set_seed, tabular_learner

from fastai_memsafe import PeriodicSaveCallback, SafeTabularDataLoaders, SharedFrame, write_preds

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("url", help="where the checkpoints and the submission go, such as s3://bucket/run")
url = parser.parse_args().url.rstrip("/")

# Stand-ins for your own files. `from_files` reads URLs too, such as "s3://bucket/train/*.parquet".
chance, n = np.random.default_rng(0), 3000
trips = pd.DataFrame({"id": range(n), "zone": chance.integers(1, 10, n), "km": chance.exponential(4, n)})
trips["fare"] = 0.5 * trips["km"] + trips["zone"] % 3
trips[:2500].to_parquet("train.parquet")
trips[2500:].drop(columns="fare").to_parquet("test.parquet")

set_seed(0)
dls = SafeTabularDataLoaders.from_df(
    SharedFrame.from_files("train.parquet"),
    procs=[Categorify, Normalize],
    cat_names=["zone"],
    cont_names=["km"],
    y_names="fare",
    bs=128,
)
learn = tabular_learner(dls, layers=[32], config={"ps": 0.05}, metrics=mae)

# With `resume=True`, a machine that comes after the training has finished only loads the weights.
learn.fit_one_cycle(2, 0.1, cbs=PeriodicSaveCallback(every_minutes=5, fname=f"{url}/checkpoints", resume=True))

write_preds(learn, dls.test_dl(SharedFrame.from_files("test.parquet")), "submission.csv", id_col="id")
bucket, folder = fsspec.url_to_fs(url)
bucket.put_file("submission.csv", f"{folder}/submission.csv")
print(f"The mean error on validation is {learn.validate()[1]:.2f}. The submission is at {url}/submission.csv")
