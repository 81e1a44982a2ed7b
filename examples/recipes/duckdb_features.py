"""Join payments to their labels with DuckDB, make features from each one's past, and train a tabular model on them.

No step makes a DataFrame of all the rows. No feature knows a later payment, its own row's label or a validation label,
so the score is fair. It needs `pip install duckdb`, and makes up its own two files.
"""

import duckdb
import numpy as np
import pandas as pd
from fastai.tabular.all import (
    Categorify,
    CategoryBlock,
    FillMissing,
    Normalize,
    RocAucBinary,
    set_seed,
    tabular_learner,
)

from fastai_memsafe import PeriodicSaveCallback, SafeColSplitter, SafeTabularDataLoaders, SharedFrame, write_preds

FIRST_VALID_DAY, FIRST_TEST_DAY = 40, 50


def write_files(count):
    chance = np.random.default_rng(0)
    day, card, shop = chance.integers(0, (60, 50, 30), (count, 3)).T
    surprise = chance.lognormal(0, 0.5, count)
    payments = pd.DataFrame(
        {"id": range(count), "day": day, "card": card, "shop": shop, "amount": (card + 1) * surprise}
    )
    payments.to_csv("payments.csv", index=False)
    is_fraud = chance.random(count) < np.where((shop % 10 == 0) | (surprise > 2), 0.8, 0.02)
    labels = payments.assign(fraud=is_fraud.astype(int))[day < FIRST_TEST_DAY]
    labels[["id", "fraud"]].sample(frac=1, random_state=0).to_csv("labels.csv", index=False)


def with_features(payments, labels):
    """DuckDB finds the frames by their names. Without `order by`, a rerun's rows may not fit its checkpoint."""
    query = f"""
        with joined as (
            -- Validation's labels are hidden from the features, as those of the test days are.
            select *, if(day < {FIRST_VALID_DAY}, fraud, null) as known from payments left join labels using (id)
        )
        select id, day, fraud, day >= {FIRST_VALID_DAY} as is_valid,
            ln(amount) as log_amount,
            ln(amount / avg(amount) over card_before) as above_usual,
            day - max(day) over card_before as days_idle,
            (coalesce(sum(known) over shop_before, 0) + 1) / (count(known) over shop_before + 10) as shop_fraud_rate
        from joined
        window card_before as (partition by card order by day range between 30 preceding and 1 preceding),
            shop_before as (partition by shop order by day range between unbounded preceding and 1 preceding)
        order by id"""
    return SharedFrame(duckdb.sql(query))


write_files(3000)
duckdb.sql("set memory_limit = '1GB'")  # Beyond that, it works on the disk.
rows = with_features(SharedFrame.from_files("payments.csv"), SharedFrame.from_files("labels.csv"))

set_seed(0)
dls = SafeTabularDataLoaders.from_df(
    rows.dropna(subset=["fraud"]),
    procs=[Categorify, FillMissing, Normalize],
    cont_names=["log_amount", "above_usual", "days_idle", "shop_fraud_rate"],
    y_names="fraud",
    y_block=CategoryBlock,
    splitter=SafeColSplitter(),
    bs=128,
)
learn = tabular_learner(dls, layers=[16], metrics=RocAucBinary())
learn.fit_one_cycle(2, 0.05, cbs=PeriodicSaveCallback(fname="fraud", resume=True))

test_dl = dls.test_dl(rows[rows.day >= FIRST_TEST_DAY].drop(columns="fraud"))
write_preds(learn, test_dl, "submission.csv", id_col="id", decode=lambda scores: {"fraud": scores[:, 1]})
print(pd.read_csv("submission.csv").head())
