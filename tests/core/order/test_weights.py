"""Weighted and balanced epochs, and the rows that validation sees."""

import pickle
import warnings
from itertools import islice

import fastai.callback.schedule  # noqa: F401
import numpy as np
import pandas as pd
import pytest
import torch
from fastai.basics import CategoryBlock, ColReader, DataBlock, DataLoaders, Learner, TfmdLists, TransformBlock
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import chisquare
from torch.utils.data import Subset

from fastai_memsafe import RandomSamplerWithEpochSize, SafeDL, SafeRandomSplitter, SharedFrame, safe_dataloaders


def table(n=400):
    kinds = np.select([np.arange(n) % 50 == 0, np.arange(n) % 5 == 0], ["rare", "scarce"], "common")
    return pd.DataFrame({"number": np.arange(n), "kind": kinds, "weight": np.arange(n) % 4}, index=np.arange(n)[::-1])


def number_of(row):
    return torch.tensor([float(row["number"])])


def loaders(rows=None, **kwargs):
    blocks = (TransformBlock, CategoryBlock)
    block = DataBlock(blocks, get_x=number_of, get_y=ColReader("kind"), splitter=SafeRandomSplitter(seed=0))
    return safe_dataloaders(block, table() if rows is None else rows, **{"num_workers": 0, "seed": 0, **kwargs})


def numbers(batches):
    return [int(x) for batch in batches for x in (batch[0] if isinstance(batch, tuple) else batch)]


def learner(dls, **kwargs):
    learn = Learner(dls, torch.nn.Linear(1, 3), **kwargs)
    learn.remove_cb(learn.progress)
    learn.logger = lambda row: None
    return learn


@given(st.lists(st.sampled_from([0, 0, 1, 2, 7.5]), min_size=2, max_size=30).filter(any), st.integers(0, 2**64))
def test_draws_follow_the_weights(weights, seed):
    weights = np.array(weights, float)
    drawn = list(RandomSamplerWithEpochSize(weights, 20_000, seed, weights=weights))
    counts, may_come = np.bincount(drawn, minlength=len(weights)), weights > 0
    assert not counts[~may_come].any()
    assert may_come.sum() == 1 or chisquare(counts[may_come], 20_000 * weights[may_come] / weights.sum()).pvalue > 1e-4


@pytest.mark.slow
def test_more_rows_than_float32_can_count():
    n = 2**24 + 1000
    weights = np.zeros(n, np.float32)
    weights[[0, -3, -1]] = 1, 1, 2
    rows, counts = np.unique(list(RandomSamplerWithEpochSize(range(n), 8000, 0, weights=weights)), return_counts=True)
    assert rows.tolist() == [0, n - 3, n - 1] and chisquare(counts, [2000, 2000, 4000]).pvalue > 1e-3


@pytest.mark.parametrize("as_frame", [pd.DataFrame, SharedFrame])
def test_every_form_of_weights_draws_the_same_training_rows(as_frame):
    column = table().weight
    forms = ["weight", column, column.to_numpy(), column.tolist(), torch.tensor(column.tolist())]
    epochs = [numbers(loaders(as_frame(table()), weights=form, epoch_size=640).train) for form in forms]
    assert all(epoch == epochs[0] for epoch in epochs) and len(epochs[0]) == 640
    training = set(numbers(loaders(drop_last=False).train))
    assert set(epochs[0]) <= {number for number in training if number % 4}


def test_balanced_classes_come_equally_often_whatever_the_workers():
    drawn = numbers(loaders(balance_by="kind", epoch_size=3000, bs=500).train)
    assert chisquare(table().kind.iloc[drawn].value_counts()).pvalue > 1e-3
    assert drawn == numbers(loaders(balance_by="kind", epoch_size=3000, bs=500, num_workers=2).train)


def test_weights_of_a_subset_and_of_a_plain_dataset():
    subset = Subset(TfmdLists(table(), lambda row: row.number), [7, 8, 9])
    for weights in ("weight", [3, 0, 1]):
        dl = SafeDL(subset, 50, weights=weights, epoch_size=200, num_workers=0)
        assert set(numbers(dl)) == {7, 9}
    drawn = numbers(SafeDL(range(10), 500, balance_by=["a"] * 9 + ["b"], epoch_size=2000, num_workers=0, seed=0))
    assert 900 < drawn.count(9) < 1100


def test_validation_and_predictions_are_untouched():
    plain, weighted = loaders(), loaders(weights="weight", epoch_size=128)
    assert numbers(weighted.valid) == numbers(plain.valid)
    for ds_idx in (0, 1):
        inputs = [learner(dls).get_preds(ds_idx, with_input=True)[0] for dls in (plain, weighted)]
        assert torch.equal(*inputs)
    assert len(learner(weighted).get_preds(dl=loaders(weights="weight", drop_last=False).train)[0]) == 320
    assert numbers(weighted.test_dl(table(9))) == list(range(9))
    assert set(numbers(weighted.train.new(bs=16))) <= {number for number in range(400) if number % 4}


@pytest.mark.parametrize("choice", [{"epoch_size": 32}, {"weights": "weight"}])
def test_validating_the_training_set_covers_it_and_uses_up_no_epoch(choice):
    seen, dls = [], loaders(drop_last=False, **choice)
    place = dls.train.state_dict()
    learn = learner(dls, metrics=lambda pred, y: seen.extend(learn.x[:, 0].tolist()) or 0)
    learn.validate(ds_idx=0)
    assert len(seen) == len(set(seen)) == 320 and dls.train.state_dict() == place


def with_weight(row, value):
    weights = np.ones(400)
    weights[row] = value
    return weights


TRAINING_ROW = SafeRandomSplitter(seed=0)(range(400))[0][5]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"weights": with_weight(TRAINING_ROW, -1)}, f"row {TRAINING_ROW} is -1"),
        ({"weights": with_weight(TRAINING_ROW, np.nan)}, f"row {TRAINING_ROW} is missing"),
        ({"weights": with_weight(TRAINING_ROW, np.inf)}, f"row {TRAINING_ROW} is inf"),
        ({"balance_by": with_weight(TRAINING_ROW, np.nan)}, f"no value in row {TRAINING_ROW}"),
        ({"weights": np.zeros(400)}, "No training row has a weight above 0"),
        ({"weights": np.ones(320)}, "320 entries, and there are 400 rows"),
        ({"weights": np.ones((400, 2))}, "one entry for each row"),
        ({"weights": {"rare": 5}}, "weight by class"),
        ({"weights": table().weight.sort_index()}, "reindex"),
        ({"weights": "kind"}, "must be numbers.*balance_by"),
        ({"weights": "wieght"}, "names no column"),
        ({"weights": "weight", "balance_by": "kind"}, "only one"),
        ({"weights": "weight", "get_idxs": lambda: [0]}, "only one"),
    ],
)
def test_bad_weights_are_refused_with_the_cause(arguments, message):
    with pytest.raises((ValueError, TypeError, KeyError), match=message):
        loaders(**arguments)


def test_the_advised_reindex_works_and_wgts_names_weights():
    rows = table()
    advised = rows.weight.sort_index().reindex(rows.index)
    assert numbers(loaders(weights=advised).train) == numbers(loaders(weights="weight").train)
    with pytest.raises(TypeError, match="weights="):
        SafeDL(range(3), wgts=[1, 2, 3])


@pytest.mark.parametrize("first", [None, [1] * 10])
@pytest.mark.parametrize("served", [0, 2, 5])
def test_set_weights_applies_from_the_next_epoch_and_is_saved(first, served):
    def loader():
        return SafeDL(range(10), 2, shuffle=True, seed=0, num_workers=0, weights=first)

    dl, only_three = loader(), np.arange(10) == 3
    batches = iter(dl)
    seen = numbers(islice(batches, served))
    dl.set_weights(only_three)
    restored = loader()
    restored.load_state_dict(pickle.loads(pickle.dumps(dl.state_dict())))
    rest = numbers(batches)
    assert seen + rest == (numbers(loader()) if served else [3] * 10)
    assert not rest or numbers(restored) == rest
    assert numbers(restored) == numbers(dl) == [3] * 10


def test_a_state_with_other_weights_is_refused():
    for make in (SafeDL, lambda rows, weights: RandomSamplerWithEpochSize(rows, 3, weights=weights)):
        for other in ([1, 2, 4], None):
            with pytest.raises(ValueError, match="other weights"):
                make(range(3), weights=other).load_state_dict(make(range(3), weights=[1, 2, 3]).state_dict())


def test_ranks_share_the_weighted_draws():
    weights = np.arange(50) % 3
    ranks = [RandomSamplerWithEpochSize(weights, 40, 0, rank, 2, weights) for rank in range(2)]
    assert np.stack([list(rank) for rank in ranks], 1).ravel().tolist() == list(
        RandomSamplerWithEpochSize(weights, 40, 0, weights=weights)
    )


def test_with_get_idxs_the_schedule_anneals_and_validation_keeps_its_order():
    hard = list(range(100))
    dls = loaders(bs=8, get_idxs=lambda: np.random.choice(hard, len(hard)))
    assert len(dls.train) == 12 and numbers(dls.valid) == numbers(loaders().valid)
    del hard[80:]
    learn = learner(dls)
    learn.fit_one_cycle(2, 1e-2)
    assert len(learn.recorder.lrs) == 20 and max(learn.recorder.lrs) > 9e-3 and learn.recorder.lrs[-1] < 2e-4


def test_a_learner_gets_the_very_rows_that_it_counted():
    generator = np.random.default_rng(0)
    learn = learner(loaders(bs=1, get_idxs=lambda: range(generator.integers(5, 50))))
    learn.fit(1)
    assert learn.pct_train == pytest.approx(1)


PAIRS = [(torch.tensor([float(number)]), number % 3) for number in range(50)]


def validated_rows(dls):
    seen = []
    learner(dls, loss_func=torch.nn.CrossEntropyLoss(), metrics=lambda pred, y: seen.append(len(y)) or 0).fit(1)
    return sum(seen)


@pytest.mark.parametrize("choice", [{"epoch_size": 20}, {"weights": np.arange(50)}, {"get_idxs": lambda: range(20)}])
@pytest.mark.parametrize("valid", [PAIRS, list(PAIRS)], ids=["the same list", "another"])
def test_from_dsets_chooses_rows_for_training_only(choice, valid):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        dls = DataLoaders.from_dsets(PAIRS, valid, bs=10, dl_type=SafeDL, num_workers=0, **choice)
        assert numbers(dls.valid) == list(range(50)) and validated_rows(dls) == 50
    assert len(dls.train) == (5 if "weights" in choice else 2)


def test_only_val_epoch_size_cuts_validation():
    def loader(**kwargs):
        return SafeDL(PAIRS, 10, num_workers=0, **kwargs)

    for choice in ({"epoch_size": 20}, {"weights": np.arange(50)}):
        with pytest.raises(ValueError, match="pass val_epoch_size"):
            DataLoaders(loader(**choice), loader(**choice))
    assert validated_rows(DataLoaders(loader(), loader(val_epoch_size=30))) == 30
    assert validated_rows(loaders(epoch_size=128, val_epoch_size=30)) == 30
    sizes = {"epoch_size": 20, "val_epoch_size": 30}
    assert validated_rows(DataLoaders.from_dsets(PAIRS, PAIRS, bs=10, dl_type=SafeDL, num_workers=0, **sizes)) == 30
