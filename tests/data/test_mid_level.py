"""`Datasets` and `TfmdLists` through `safe_dataloaders`. `test_tutorials.py` has those that fastai has set up."""

import tracemalloc
from copy import deepcopy
from operator import attrgetter

import numpy as np
import pandas as pd
import pytest
import torch
from doodles import describe, epoch_of, table
from fastai.text import all as fa
from resuming import Strike, assert_resumes_exactly, crash_elsewhere, outcome, saver, trained_by, unseed
from texts import SPACES, queries

from fastai_memsafe import SafeDL, SafeRandomSplitter, SharedFrame, SharedList, safe_dataloaders
from fastai_memsafe.data.batches.fast_path import DataBlockMaker, default_maker

IN_ORDER = {"bs": 8, "shuffle": False, "num_workers": 0}


def score(row: pd.Series):
    return torch.tensor([row["score"]], dtype=torch.float32)


def pipelines(get_x=score):
    return [[get_x], [fa.ColReader("word"), fa.Categorize()]]


def epochs(dls):
    return [epoch_of(dl) for dl in dls.loaders]


def predicted(dls):
    torch.manual_seed(0)
    fa.Learner(dls, torch.nn.Linear(1, 4)).export()
    return describe(fa.load_learner("export.pkl").predict(table().iloc[3])[1:])


@pytest.mark.filterwarnings("ignore:.*pickle")
def test_datasets_over_a_frame_are_split_and_set_up_as_stock_would():
    splitter = fa.ColSplitter()
    stock = fa.Datasets(table(), pipelines(), splits=splitter(table())).dataloaders(**IN_ORDER)
    unfitted = fa.Datasets(SharedFrame(table()), pipelines(), do_setup=False)
    fitted = fa.Datasets(table(), pipelines(), splits=splitter(table()))
    for ours in (safe_dataloaders(unfitted, splitter=splitter, **IN_ORDER), safe_dataloaders(fitted, **IN_ORDER)):
        assert isinstance(default_maker(ours.train), DataBlockMaker) and list(ours.vocab) == list(stock.vocab)
        assert epochs(ours) == epochs(stock) and predicted(ours) == predicted(stock)


def test_one_row_may_be_a_dict_as_a_hugging_face_dataset_gives_it():
    datasets = fa.Datasets(SharedFrame(table()), pipelines(lambda row: row["score"] * torch.ones(1)), do_setup=False)
    dls = safe_dataloaders(datasets, splitter=fa.EndSplitter(), **IN_ORDER)
    assert dls.test_dl([{"score": 2.5}]).one_batch()[0].tolist() == [[2.5]]


def test_datasets_that_fastai_set_up_on_a_frame_take_pandas_rows():
    tfms = pipelines(lambda row: score(row))
    dls = safe_dataloaders(fa.Datasets(SharedFrame(table()), tfms, splits=fa.EndSplitter()(table())), **IN_ORDER)
    assert epoch_of(dls.test_dl(table()[96:], with_labels=True)) == epoch_of(dls.valid)


class Centred(fa.Transform):
    def setups(self, numbers):
        self.mean = np.mean(list(numbers))

    def encodes(self, number):
        return torch.tensor(number - self.mean)


def test_lists_over_a_shared_list_are_fitted_on_the_training_rows():
    lists = fa.TfmdLists(SharedList(range(10)), Centred(), do_setup=False)
    dls = safe_dataloaders(lists, splitter=fa.EndSplitter(0.3), **IN_ORDER)
    assert dls.valid.one_batch().tolist() == [4, 5, 6] and dls.test_dl([0]).one_batch().tolist() == [-3]


def test_text_over_a_frame_has_stocks_vocabulary():
    def datasets(rows, **kwargs):
        tfms = [attrgetter("text"), fa.Tokenizer.from_df("text", tok=SPACES, n_workers=0), fa.Numericalize()]
        return fa.Datasets(rows, [tfms], dl_type=fa.LMDataLoader, **kwargs)

    stock = datasets(queries(30), splits=fa.EndSplitter()(range(30))).dataloaders(**IN_ORDER)
    ours = safe_dataloaders(datasets(SharedFrame(queries(30)), do_setup=False), splitter=fa.EndSplitter(), **IN_ORDER)
    assert ours.vocab == stock.vocab and epochs(ours) == epochs(stock)


def test_no_object_is_made_for_each_row():
    words = pd.Categorical.from_codes(np.arange(1_000_000) % 2, ["cat", "map"])
    rows = SharedFrame(pd.DataFrame({"score": 0.0, "word": words}))
    tracemalloc.start()
    try:
        dls = safe_dataloaders(
            fa.Datasets(rows, pipelines(), do_setup=False), splitter=SafeRandomSplitter(), **IN_ORDER
        )
        assert len(dls.one_batch()[0]) == 8 and tracemalloc.get_traced_memory()[1] < 6 * len(rows)
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_an_unseeded_split_is_resumed():
    def script(strike):
        fa.set_seed(0 if not fa.Path("models").exists() else 1)
        datasets = fa.Datasets(SharedFrame(table()), pipelines(), do_setup=False)
        dls = safe_dataloaders(datasets, splitter=SafeRandomSplitter(), bs=16, num_workers=0)
        learn = fa.Learner(dls, torch.nn.Linear(1, 4))
        learn.fit(2, cbs=[saver(), strike])
        return outcome(learn)

    assert_resumes_exactly(script, Strike("after_step", 5), at=(0, 4), steps=8)


def words(*steps):
    return [fa.ColReader("text"), *steps, fa.Numericalize(), lambda ids: ids[:1].float()]


@pytest.mark.parametrize(
    ("x", "y"),
    [
        (words(fa.Tokenizer(SPACES)), ("category", fa.Categorize())),
        ([fa.ColReader("id"), Centred(), lambda x: x[None].float()], ("id", fa.Categorize(add_na=True))),
    ],
)
def test_transforms_that_are_set_up_on_an_unseeded_split_resume(x, y):
    def script(watch):
        unseed()
        rows = SharedFrame(queries(40).assign(id=range(40), category=["card", "top up"] * 20))
        datasets = fa.Datasets(rows, deepcopy([x, [fa.ColReader(y[0]), y[1]]]), do_setup=False)
        dls = safe_dataloaders(datasets, splitter=SafeRandomSplitter(), bs=4, num_workers=0)
        fa.Learner(dls, torch.nn.Linear(1, 40)).fit(1, cbs=[saver(), watch])

    crash_elsewhere(script, 5)
    assert trained_by(script) == ((0, 4), 4)


def test_what_would_be_wrong_is_refused():
    class Mine(fa.TfmdLists):
        pass

    for fitted in ({}, {"do_setup": False, "splits": [[0], [1]]}):
        with pytest.raises(ValueError, match="do_setup=False and without splits="):
            safe_dataloaders(fa.Datasets(table(), pipelines(), **fitted), splitter=SafeRandomSplitter())
    with pytest.raises(TypeError, match="takes no source"):
        safe_dataloaders(fa.Datasets(table(), pipelines()), 16)
    with pytest.raises(TypeError, match="needs a source"):
        safe_dataloaders(fa.DataBlock())
    mine = Mine(SharedList(range(10)), Centred(), splits=[range(7), range(7, 10)])
    with pytest.raises(TypeError, match=r"Mine is a subclass.*dl_type=SafeDL"):
        safe_dataloaders(mine)
    assert mine.dataloaders(dl_type=SafeDL, **IN_ORDER).valid.one_batch().tolist() == [4, 5, 6]
