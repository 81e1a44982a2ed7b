"""Forecast a week of each store's sales from the four weeks before it, with windows that slide over the series.

A window is only a position in one mapped column, so overlapping windows take no room. None spans two stores or a
missing day, and training sees no day of the validation weeks. It needs `pip install duckdb`, and makes up its sales.
"""

import duckdb
import numpy as np
import pandas as pd
import torch
from fastai.basics import DataBlock, L1LossFlat, Learner, TransformBlock, set_seed

from fastai_memsafe import PeriodicSaveCallback, SafeColSplitter, SharedFrame, safe_dataloaders, write_preds

PAST, FUTURE = 28, 7
FIRST_VALID_DAY, LAST_DAY = 126, 139

chance = np.random.default_rng(0)
store, day = np.divmod(np.arange(6 * (LAST_DAY + 1)), LAST_DAY + 1)
sold = chance.poisson(100 * (store + 1) * np.where((day + store) % 7 < 2, 2, 1))  # Each has two busy days a week.
table = pd.DataFrame({"store": store, "day": day, "sold": sold}).query("day >= 5 * store")  # Some opened later,
table.query("store != 2 or day != 60").sample(frac=1, random_state=0).to_csv("sales.csv", index=False)  # or shut a day.

sales = SharedFrame.from_files("sales.csv")
days = SharedFrame(
    duckdb.sql(f"""
        select store, day, sold::float as sold, row_number() over (order by store, day) as stop,
            (lag(day, {PAST - 1}) over series = day - {PAST - 1}) is true as has_past,
            (lead(day, {FUTURE}) over series = day + {FUTURE}) is true as has_future
        from sales window series as (partition by store order by day) order by store, day""")
)
values = days["sold"].to_numpy()  # It lies over the file, and is no copy.

# A window goes by the last day that it knows. One whose forecast straddles the first validation day is in neither set.
windows = SharedFrame(
    duckdb.sql(f"""
        select store, day, stop, day + 1 >= {FIRST_VALID_DAY} as is_valid from days
        where has_past and has_future and (is_valid or day + {FUTURE} < {FIRST_VALID_DAY}) order by stop""")
)


def past(window):
    return torch.tensor(values[window.stop - PAST : window.stop])


def future(window):
    return torch.tensor(values[window.stop : window.stop + FUTURE])


class Forecaster(torch.nn.Linear):
    def forward(self, known):
        level = known.mean(1, keepdim=True) + 1  # A mean of the whole series would leak its future.
        return (super().forward(known / level - 1) + 1) * level


set_seed(0)
dblock = DataBlock((TransformBlock, TransformBlock), get_x=past, get_y=future, splitter=SafeColSplitter())
dls = safe_dataloaders(dblock, windows, bs=32, num_workers=0)
learn = Learner(dls, Forecaster(PAST, FUTURE), L1LossFlat())
learn.fit_one_cycle(2, 0.05, cbs=PeriodicSaveCallback(fname="sales", resume=True))
print(f"Mean error in the validation weeks: {learn.final_record[1]:.1f} sales a day")

latest = SharedFrame(duckdb.sql(f"select store, stop from days where day = {LAST_DAY} and has_past order by store"))
write_preds(learn, dls.test_dl(latest), "forecast.csv", id_col="store")
print(pd.read_csv("forecast.csv").round())
