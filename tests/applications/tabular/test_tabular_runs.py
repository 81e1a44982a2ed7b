"""Whole runs on tables: kills, ranks, weights, exports and what follows training."""

import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai import collab
from fastai.tabular import all as fa
from places import FORMATS
from ranks import on_two_ranks, results, together
from resuming import Strike, crash_elsewhere, finish, outcome, run, saver
from tabular_data import adult_loaders, adults, quietly, ratings, whole

from fastai_memsafe import SafeCollabDataLoaders, SafeInterpretation, SharedFrame, write_preds

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:.*pickle")


def tabular_learner(**changes):
    return fa.tabular_learner(adult_loaders(**changes), layers=[8], config={"ps": 0.2}, metrics=fa.accuracy)


def collab_learner(**changes):
    dls = SafeCollabDataLoaders.from_df(ratings(), item_name="title", bs=32, **changes)
    return collab.collab_learner(dls, n_factors=4, y_range=(0, 5.5))


def start_by_chance(chance):
    """The generators of a new process. One that `set_seed` had touched would have a seed of 32 bits."""
    fa.set_seed(chance)
    torch.manual_seed(2**40 + chance)


def script(strike, make_learner, chance, **changes):
    """As a tutorial's, which sets no seed: `chance` stands for the state that the process happens to start in."""
    start_by_chance(chance)
    learn = make_learner(**changes)
    rows = adults() if make_learner is tabular_learner else ratings()
    test_dl = learn.dls.test_dl(rows.head(20))
    learn.fit_one_cycle(2, 0.01, cbs=[strike, saver()])
    return {
        **outcome(learn),
        "valid": list(learn.dls.valid.items.index),
        "test": learn.get_preds(dl=test_dl)[0].tolist(),
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make_learner", "changes"),
    [
        (tabular_learner, {"num_workers": 1, "epoch_size": 100}),
        (collab_learner, {}),
        pytest.param(tabular_learner, {"weights": "age"}, marks=pytest.mark.slow),
        pytest.param(collab_learner, {"seed": 42}, marks=pytest.mark.slow),
    ],
)
def test_a_killed_run_without_a_seed_resumes_exactly(make_learner, changes):
    arguments = {"make_learner": make_learner, **changes}
    assert run(script, Strike("after_step", 9), chance=1, **arguments).code < 0
    assert finish(script, chance=2, **arguments) == finish(script, folder="unbroken", chance=1, **arguments)


@pytest.mark.parametrize(
    "changes",
    [
        {"cont_names": ["age", "id", "education-num"]},
        {"procs": [fa.Categorify, fa.FillMissing(fa.FillStrategy.mode), fa.Normalize]},
    ],
)
def test_other_columns_or_procs_are_another_experiment(changes):
    crash_elsewhere(lambda watch: tabular_learner().fit(1, cbs=[saver(), watch]), 5)
    with pytest.raises(Exception, match=r"(?s)fnlwgt.*'id'|'id'.*fnlwgt|FillMissing\(mode\)"):
        tabular_learner(**changes).fit(1, cbs=saver())


@pytest.mark.slow
@pytest.mark.parametrize("make_learner", [tabular_learner, collab_learner])
def test_ranks_without_a_seed_share_one_split_and_resume(make_learner):
    def training(rank, strike, chance):
        start_by_chance(chance + rank)
        learn = make_learner()
        with together(learn):
            learn.fit(2, cbs=[strike, saver()])
        valid = [part.tolist() for part in whole(learn.dls.valid)]
        return valid, outcome(learn)["values"][-1][1:], [weight.tolist() for weight in learn.model.parameters()]

    first, second = results(on_two_ranks(training, folder="unbroken", chance=0))
    assert first == second
    on_two_ranks(training, Strike("after_step", 6), Strike("after_step", 6), chance=0)
    assert list(Path("run/models/checkpoint").glob("*/model.pth"))
    assert results(on_two_ranks(training, chance=10)) == [first, second]


def test_weights_count_in_the_users_rows():
    df = adults().assign(wanted=lambda df: (df["age"] < 30) * 1.0)
    in_order = {"valid_idx": range(40), "procs": [fa.Categorify, fa.FillMissing], "epoch_size": 800}
    for weights in ({"weights": "wanted"}, {"weights": df["wanted"].to_numpy()}, {"wgts": df["wanted"][40:]}):
        dls = adult_loaders(df, **in_order, **weights)
        ages = torch.cat([continuous[:, 0] for _, continuous, _ in dls.train])
        assert set(ages.tolist()) == set(df["age"][40:][df["wanted"][40:] > 0])
        assert torch.cat([batch[1][:, 0] for batch in dls.valid]).tolist() == df["age"][:40].tolist()
    labels = torch.cat([batch[2] for batch in adult_loaders(balance_by="salary", epoch_size=2000, seed=0).train])
    assert labels.float().mean() == pytest.approx(0.5, abs=0.05)


def test_an_export_has_no_rows_and_predicts_the_same():
    def exported_size(learn):
        learn.export("export.pkl")
        return os.path.getsize("export.pkl")

    many = adults().sample(20_000, replace=True, random_state=0)
    learn = tabular_learner(seed=0)
    assert exported_size(tabular_learner(rows=many, weights=np.ones(20_000))) < exported_size(learn) + 10_000
    loaded, rows = fa.load_learner("export.pkl"), adults().drop(columns="salary")
    expected = learn.get_preds(dl=learn.dls.test_dl(rows))[0]
    assert torch.equal(loaded.get_preds(dl=loaded.dls.test_dl(SharedFrame(rows)))[0], expected)
    with quietly():
        torch.testing.assert_close(loaded.predict(SharedFrame(rows).iloc[3])[2], expected[3])
    copied = pickle.loads(pickle.dumps(learn.dls))
    torch.testing.assert_close(whole(copied.valid), whole(learn.dls.valid), rtol=0, atol=0)


def test_exports_of_version_1():
    formats = FORMATS
    learn = fa.load_learner(formats / "export-tabular-v1.pkl")
    row = pd.Series({"workclass": "Private", "zone": 2, "age": 80, "fnlwgt": 50_000, "education-num": np.nan})
    with quietly():
        shown, label, scores = learn.predict(row)
    assert (learn.dls.vocab[label], scores[1].item()) == (">=50k", pytest.approx(0.9806, abs=1e-4))
    assert shown.decode().items["workclass"].tolist() == ["Private"]
    learn = fa.load_learner(formats / "export-collab-v1.pkl")
    predictions, _ = learn.get_preds(dl=learn.dls.test_dl(pd.DataFrame({"user": [1, 1], "title": ["Film 4", "New"]})))
    assert predictions.tolist() == pytest.approx([5.0914, 2.9334], abs=1e-4)


def test_submissions_and_interpretation():
    learners = [tabular_learner(seed=seed) for seed in (0, 1)]
    learn, rows = learners[0], adults().drop(columns="salary")
    scores = [each.get_preds(dl=each.dls.test_dl(rows))[0] for each in learners]
    best = pd.read_csv(write_preds(learn, learn.dls.test_dl(rows), "best.csv", top_k=1, id_col="id"))
    assert best.to_dict("list") == {"id": list(rows["id"]), "salary": list(learn.dls.vocab[scores[0].argmax(1)])}
    averaged = pd.read_csv(write_preds(learners, learn.dls.test_dl(rows), "mean.csv", resume=True))
    np.testing.assert_allclose(averaged, sum(scores) / 2, atol=1e-6)

    ours, stock = SafeInterpretation.from_learner(learn), fa.ClassificationInterpretation.from_learner(learn)
    assert (ours.confusion_matrix() == stock.confusion_matrix()).all()
    losses, indices, items = ours.top_losses(5, items=True)
    torch.testing.assert_close((losses, indices), tuple(stock.top_losses(5)), check_dtype=False)
    assert list(items["id"]) == list(learn.dls.valid.items["id"].iloc[indices.tolist()])

    learn = collab_learner()
    predicted = pd.read_csv(write_preds(learn, learn.dls.valid, "ratings.csv", id_col="user"))
    np.testing.assert_allclose(predicted["rating"], learn.get_preds()[0], atol=1e-6)
