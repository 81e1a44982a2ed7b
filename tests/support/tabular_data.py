"""Small tables in the shapes of fastai's tutorials, and the comparison with fastai's own loaders."""

import warnings
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.tabular.all import Categorify, FillMissing, Normalize

from fastai_memsafe import SafeTabularDataLoaders


def adults(n=200):
    chance = np.random.default_rng(0)
    df = pd.DataFrame(
        {
            "id": np.arange(n) + 1000,
            "age": chance.integers(17, 90, n),
            "workclass": chance.choice(["Private", "Self-emp", "State-gov", None], n),
            "zone": chance.zipf(1.5, n) % 500,  # Many of its values are in one row only.
            "fnlwgt": chance.integers(10_000, 900_000, n),
            "education-num": np.where(chance.random(n) < 0.2, np.nan, chance.normal(10, 3, n).round(2)),
        }
    )
    return df.assign(salary=np.where(df["age"] > 65, ">=50k", "<50k"))


def settings(**changes):
    return {
        "procs": [Categorify, FillMissing, Normalize],
        "cat_names": ["workclass", "zone"],
        "cont_names": ["age", "fnlwgt", "education-num"],
        "y_names": "salary",
        "bs": 16,
        **changes,
    }


def adult_loaders(rows=None, **changes):
    return SafeTabularDataLoaders.from_df(adults() if rows is None else rows, **settings(**changes))


def ratings(n=300):
    chance = np.random.default_rng(0)
    movie = chance.integers(0, 25, n)
    columns = {"user": chance.zipf(1.4, n) % 300, "movie": movie, "rating": movie % 5 + 1}
    return pd.DataFrame({**columns, "title": [f"Film {number}" for number in movie]})


@contextmanager
def quietly():
    """fastai's own tabular code draws warnings from pandas and torch."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def whole(dl):
    """Every row of a loader, in order, as one batch."""
    with quietly():
        return [torch.cat(parts) for parts in zip(*dl.new(shuffle=False, drop_last=False, bs=50), strict=True)]


def assert_same_batches(ours, theirs):
    for our, their in zip(whole(ours), whole(theirs), strict=True):
        assert type(our) is type(their)
        torch.testing.assert_close(our, their, rtol=1e-4, atol=1e-4, equal_nan=True)


def assert_same_as_stock(ours, stock):
    for names in ("cat_names", "cont_names", "y_names"):
        assert list(getattr(ours, names)) == list(getattr(stock, names))
    assert getattr(ours, "c", None) == getattr(stock, "c", None)
    assert type(getattr(ours, "loss_func", None)) is type(getattr(stock, "loss_func", None))
    assert list(getattr(ours, "vocab", ())) == list(getattr(stock, "vocab", ()))
    classes = [{label: list(each) for label, each in getattr(dls, "classes", {}).items()} for dls in (ours, stock)]
    assert classes[0] == classes[1]
    assert getattr(ours, "na_dict", None) == getattr(stock, "na_dict", None)
    for figures in ("means", "stds"):  # pandas adds up in float32.
        assert getattr(ours, figures, {}) == pytest.approx(getattr(stock, figures, {}), 1e-5, 1e-5, nan_ok=True)
    for our, their in zip(ours.loaders, stock.loaders, strict=True):
        assert len(our) == len(their) and list(our.items.index) == list(their.items.index)
        assert_same_batches(our, their)
