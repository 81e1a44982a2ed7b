"""Folds cover every row once, share out each class, keep groups whole, and never change."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastai_memsafe import SafeFoldSplitter, SharedFrame
from fastai_memsafe.core.order.folds import ROWS_AT_ONCE


def folds_of(rows, n_folds=5, **settings):
    """Each row's fold, having checked that the splits are whole and in order."""
    folds = np.full(len(rows), -1)
    for fold in range(n_folds):
        train, valid = map(np.asarray, SafeFoldSplitter(fold, n_folds, **settings)(rows))
        assert (folds[valid] == -1).all()
        folds[valid] = fold
        assert np.array_equal(valid, np.flatnonzero(folds == fold))
        assert np.array_equal(train, np.flatnonzero(folds != fold))
    assert folds.min() == 0
    return folds


def spread(folds, n_folds=5):
    return np.ptp(np.bincount(folds, minlength=n_folds))


@given(
    st.lists(st.sampled_from(["a", "a", "b", "c", "d", None]), min_size=4, max_size=60),
    st.integers(2, 4),
    st.integers(0, 9),
)
def test_classes_and_sizes_differ_by_at_most_one_row(labels, n_folds, seed):
    folds = folds_of(pd.DataFrame({"y": labels}), n_folds, stratify="y", seed=seed)
    assert spread(folds, n_folds) <= 1
    assert all(spread(folds[[label == y for y in labels]], n_folds) <= 1 for label in set(labels))
    assert spread(folds_of(labels, n_folds, seed=seed), n_folds) <= 1


def test_classes_and_groups_that_span_blocks():
    rng, n = np.random.default_rng(0), 2 * ROWS_AT_ONCE + 77
    labels, users = rng.zipf(1.5, n) % 300, rng.integers(0, 50_000, n)
    frame = SharedFrame(pd.DataFrame({"y": labels, "user": users}))
    folds = folds_of(frame, 3, stratify="y")
    assert np.ptp(pd.crosstab(labels, folds).to_numpy(), axis=1).max() <= 1 and spread(folds, 3) <= 1
    folds = folds_of(frame, 3, group="user")
    assert pd.Series(folds).groupby(users).nunique().max() == 1 and spread(folds, 3) < n / 1000


@given(st.lists(st.integers(1, 30), min_size=3, max_size=20), st.integers(0, 9))
def test_groups_stay_whole_and_no_fold_is_empty(sizes, seed):
    users = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    folds = folds_of(pd.DataFrame({"user": users.astype(str)}), 3, group="user", seed=seed)
    assert pd.Series(folds).groupby(users).nunique().max() == 1
    assert len(set(folds)) == 3 and spread(folds, 3) <= max(sizes)


def test_a_rare_class_is_shared_out_among_whole_groups():
    patients = np.repeat(np.arange(100), 4)
    rows = pd.DataFrame({"patient": patients, "ill": patients < 10})
    for seed in range(3):
        folds = folds_of(rows, stratify="ill", group="patient", seed=seed)
        assert (folds.reshape(100, 4) == folds[::4, None]).all()
        assert pd.crosstab(folds, rows["ill"]).to_numpy().tolist() == [[72, 8]] * 5


@pytest.mark.parametrize("settings", [{}, {"stratify": "y"}, {"group": "y"}])
def test_each_row_is_as_likely_in_any_fold(settings):
    rows, counts = pd.DataFrame({"y": np.arange(24) % 6}), np.zeros(24)
    for seed in range(150):
        counts[np.asarray(SafeFoldSplitter(1, 3, seed=seed, **settings)(rows)[1])] += 1
    assert counts.min() > 28 and counts.max() < 72  # Four standard deviations round 50


@pytest.mark.parametrize("argument", ["stratify", "group"])
def test_folds_depend_on_the_values_and_not_on_how_they_are_kept(argument):
    numbers = np.random.default_rng(0).integers(-4, 5, 60)
    for column, dtypes in [
        (numbers, ["int8", "Int64", "category"]),
        (numbers.astype(str), [object, "string", "category"]),
    ]:
        df = pd.DataFrame({"y": column}, index=np.arange(60)[::-1])
        frames = [kind(df.astype(dtype)) for dtype in dtypes for kind in (pd.DataFrame, SharedFrame)]
        frames.append(SharedFrame(df.iloc[::-1]).iloc[::-1])
        splitter = pickle.loads(pickle.dumps(SafeFoldSplitter(2, **{argument: "y"})))
        assert {tuple(splitter(frame)[1]) for frame in frames} == {tuple(splitter(df)[1])}


def test_a_seed_gives_the_folds_that_it_always_has():
    rows = pd.DataFrame({"y": list("aabbbcaabbca"), "user": np.arange(12) // 2})
    settings = [{}, {"stratify": "y"}, {"group": "user"}, {"stratify": "y", "group": "user"}]
    assert ["".join(map(str, folds_of(rows, 3, **given))) for given in settings] == [
        "201121102020",
        "210020012112",
        "110011222200",
        "110011222200",
    ]


@pytest.mark.slow
def test_ram_does_not_grow_with_the_rows_or_the_groups():
    def peak(n):
        frame = SharedFrame(pd.DataFrame({"y": np.arange(n) % 7, "user": np.arange(n) // 2}))
        tracemalloc.start()
        splits = SafeFoldSplitter(0, stratify="y")(frame), SafeFoldSplitter(0, group="user")(frame)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert all(len(train) + len(valid) == n for train, valid in splits)
        return most

    assert peak(1_500_000) < peak(500_000) + 2**20


ROWS = pd.DataFrame({"y": [*"aabbcc"], "gaps": [1, 1, 2, None, 3, 3], "tags": [["a"]] * 6})


@pytest.mark.parametrize(
    ("settings", "rows", "message"),
    [
        ({"fold": 5}, ROWS, "from 0 to 4"),
        ({"fold": -1}, ROWS, "at least 0"),
        ({"n_folds": 1}, ROWS, "at least 2"),
        ({"seed": None}, ROWS, "seed must be a whole number"),
        ({"n_folds": 7}, ROWS, "too few for 7 folds"),
        ({"stratify": "z"}, SharedFrame(ROWS), "stratify='z' is not a column"),
        ({"stratify": ROWS["y"]}, ROWS, "label of one column, not a Series"),
        ({"stratify": "tags"}, SharedFrame(ROWS), "one plain value in each row"),
        ({"stratify": "y"}, list("abcdef"), "needs a DataFrame"),
        ({"group": "y"}, ROWS, "Lower `n_folds` to 3"),
        ({"group": "y"}, ROWS.assign(y=1), "a column with more than one"),
        ({"group": "gaps"}, ROWS, "Row 3 has no value"),
    ],
)
def test_bad_settings(settings, rows, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        SafeFoldSplitter(**{"fold": 0, **settings})(rows)


@pytest.mark.parametrize("as_frame", [pd.DataFrame, SharedFrame])
def test_stratifying_by_a_measurement_is_refused_with_advice_that_works(as_frame):
    rows, splitter = as_frame(pd.DataFrame({"price": np.linspace(0, 1, 20)})), SafeFoldSplitter(0, stratify="price")
    with pytest.raises(ValueError, match=r"only once.*rounds it"):
        splitter(rows)
    assert len(splitter(rows.assign(price=lambda df: df["price"].round()))[1]) == 4


def test_stock_and_safe_loaders_take_the_same_fold():
    from fastai.data.all import CategoryBlock, ColReader, DataBlock, RegressionBlock

    from fastai_memsafe import safe_dataloaders

    rows, splitter = pd.DataFrame({"x": np.arange(30.0), "y": [*"aab"] * 10}), SafeFoldSplitter(1, stratify="y")
    block = DataBlock((RegressionBlock, CategoryBlock), get_x=ColReader("x"), get_y=ColReader("y"), splitter=splitter)
    for dls in (block.dataloaders(rows, bs=8, num_workers=0), safe_dataloaders(block, rows, bs=8, num_workers=0)):
        assert dls.valid.one_batch()[0].tolist() == list(splitter(rows)[1])
