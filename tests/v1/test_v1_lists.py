import gc
import os
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from fastai import vision as stock
from fastai.vision import DatasetType, FloatList, ImageDataBunch, ImageList, ItemList, Learner
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import in_child
from v1_doodles import classic_bunch, draw, label_lists, learner, quiet, table

from benchmarks.support.measure import proc_mb
from fastai_memsafe import SafeRandomSplitter
from fastai_memsafe.v1 import SharedFrame, SharedImageList, SharedItemList

pytestmark = quiet


def assert_same(ours, theirs):
    assert getattr(ours.train.y, "c2i", None) == getattr(theirs.train.y, "c2i", None)
    for a, b in zip(ours.lists, theirs.lists, strict=True):
        assert type(a.y) is type(b.y) and len(a.items) == len(b.items)
        for name in ("classes", "c"):
            assert getattr(a.y, name, None) == getattr(b.y, name, None)
        for i in range(len(b.items)):
            for mine, expected in zip(a[i], b[i], strict=True):
                assert type(mine) is type(expected) or isinstance(expected, np.integer)
                mine, expected = (v.data if isinstance(v, stock.ItemBase) else v for v in (mine, expected))
                np.testing.assert_array_equal(mine, expected, strict=True)
            assert str(a.y[i]) == str(b.y[i])


SPLITS = {
    "random": lambda items: items.split_by_rand_pct(0.3, seed=1),
    "column": lambda items: items.split_from_df(),
    "idx": lambda items: items.split_by_idx([7, 3, 50]),
    "idxs": lambda items: items.split_by_idxs(list(range(30)), np.arange(40, 50)),
    "func": lambda items: items.split_by_valid_func(lambda key: key % 7 == 0),
    "subsets": lambda items: items.split_subsets(0.5, 0.1, seed=2),
    "none": lambda items: items.split_none(),
    "partial": lambda items: items.use_partial_data(0.5, seed=3).split_by_rand_pct(0.2, seed=4),
}
LABELS = {
    "text": lambda lists: lists.label_from_df(),
    "int": lambda lists: lists.label_from_df("round"),
    "classes": lambda lists: lists.label_from_df("round", classes=[1, 0, 5]),
    "delimited": lambda lists: lists.label_from_df("tags", label_delim=" "),
    "one hot": lambda lists: lists.label_from_df(["round", "dark"]),
    "float": lambda lists: lists.label_from_df("score"),
    "log": lambda lists: lists.label_from_df("score", label_cls=FloatList, log=True),
    "floats": lambda lists: lists.label_from_df(["score", "size"], label_cls=FloatList),
    "func text": lambda lists: lists.label_from_func(lambda key: "xyz"[key % 3]),
    "func float": lambda lists: lists.label_from_func(lambda key: key / 7),
    "func list": lambda lists: lists.label_from_func(lambda key: ["xyz"[key % 3], "ab"[key % 2]]),
    "const": lambda lists: lists.label_const(3),
    "empty": lambda lists: lists.label_empty(),
    "lists": lambda lists: lists.label_from_lists(["b", "a"] * 35, ["a"] * 30),
}


@pytest.mark.parametrize(
    ("split", "label"), [*((s, "text") for s in SPLITS), *(("random", name) for name in list(LABELS)[1:])]
)
def test_splits_and_labels_match_stock(split, label):
    assert_same(*(LABELS[label](SPLITS[split](kind.from_df(table()))) for kind in (SharedItemList, ItemList)))


@pytest.mark.parametrize("cols", ["word", ["score", "size"], ["word", "key"]])
def test_items_from_a_shared_frame_match_stock(cols):
    ours, theirs = SharedItemList.from_df(SharedFrame(table()), cols=cols), ItemList.from_df(table(), cols=cols)
    assert_same(ours.split_from_df().label_from_df(), theirs.split_from_df().label_from_df())


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=15)
@given(st.lists(st.sampled_from("abcdefg"), min_size=4, max_size=20), st.integers(0, 9))
def test_unknown_validation_labels_are_left_out_as_in_stock(words, seed):
    df = pd.DataFrame({"key": range(len(words)), "word": words})
    assert_same(*(k.from_df(df).split_by_rand_pct(0.5, seed).label_from_df() for k in (SharedItemList, ItemList)))


def test_rows_outside_the_classes_are_named_in_a_warning():
    with pytest.warns(UserWarning, match="75 rows are left out.*map"):
        lists = SharedItemList.from_df(table()).split_none().label_from_df(classes=["cat"])
    assert list(lists.train.items) == list(range(1, 100, 4)) == list(lists.train.inner_df["key"])


def test_rows_may_have_any_number_of_tags_and_can_be_filtered():
    df = pd.DataFrame({"key": range(5), "tags": ["b a", "", "c", "x", "a b c"]})
    lists = SharedItemList.from_df(df).filter_by_func(lambda key: key != 3).split_none().label_from_df(label_delim=" ")
    assert [str(lists.train.y[i]) for i in range(4)] == ["b;a", "", "c", "a;b;c"]
    lists.filter_by_func(lambda key, tags: not tags)
    assert [(x, y.data.tolist()) for x, y in lists.train[1:]] == [(2, [0, 0, 1]), (4, [1, 1, 1])]


def test_a_safe_splitter_works():
    items = SharedItemList.from_df(table())
    train, valid = SafeRandomSplitter(0.2, seed=0)(items.items)
    lists = items.split_by_idxs(train, valid).label_from_df()
    assert [str(y) for _, y in lists.valid] == list(table().word[list(valid)])


def test_image_files_match_stock():
    for key in range(12):
        Path(f"data/{key % 2}").mkdir(parents=True, exist_ok=True)
        PIL.Image.fromarray(draw(key)).save(f"data/{key % 2}/{key}.png")
    df = pd.DataFrame({"name": [f"{key % 2}/{key}" for key in range(12)]})
    for make in (lambda k: k.from_df(df, ".", folder="data", suffix=".png"), lambda k: k.from_folder("data")):
        ours, theirs = (make(k).split_by_idx([2, 5]).label_from_folder() for k in (SharedImageList, ImageList))
        assert_same(ours, theirs)
        assert list(ours.train.items) == list(theirs.train.items)
        assert theirs.train.sizes and not ours.train.sizes


def test_open_fn_may_give_any_kind_of_image():
    expected = torch.tensor(draw(5))[None] / 255
    for wrap in (lambda a: a, PIL.Image.fromarray, lambda a: expected, lambda a: stock.Image(expected)):
        images = SharedImageList.from_df(table(), open_fn=lambda key, w=wrap: w(draw(key)), convert_mode="L")
        assert torch.equal(images[5].data, expected)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda items: items.add(items), "`add` is not supported"),
        (lambda items: items.new(items.items, processor=stock.PreProcessor()), "`processor` is not supported"),
        (lambda items: items.split_none().label_from_df(label_cls=stock.SegmentationLabelList), "SegmentationLabel"),
        (lambda items: items.split_none().label_from_df(label_cls=stock.ObjectCategoryList), "ObjectCategoryList"),
        (lambda items: items.label_from_df(), "Split the list"),
        (lambda items: items.split_from_df("word"), "holds text"),
        (lambda items: items.split_none().label_from_df("nope"), "no column 'nope'"),
        (lambda items: items.split_none().label_from_lists(["a"], []), "1 labels for 100 items"),
        (lambda items: items.split_none().label_from_df().databunch(bs=8, epoch_size=4), "epoch_size"),
        (lambda items: items.from_df(pd.DataFrame({"name": ["a", None]})), "'name' has a missing value in row 1"),
        (lambda items: items.from_df(table(), open_fn=str)[0], "open_fn must return"),
    ],
)
def test_what_cannot_work_is_refused_by_name(use, message):
    with pytest.raises((NotImplementedError, ValueError, KeyError, TypeError), match=message):
        use(SharedImageList.from_df(table(), open_fn=draw))


class Keys(stock.Callback):
    def __init__(self):
        self.seen = []

    def on_batch_begin(self, last_input, train, **kwargs):
        self.seen += last_input[:, 0, 0, 0].int().tolist() if train else []


@pytest.mark.parametrize("classic", [False, True])
def test_only_training_uses_up_epochs(classic, stock_loading):
    lists, keys = label_lists(lambda key: torch.full((1, 1, 1), float(key))), Keys()
    data = classic_bunch(lists, workers=12) if classic else lists.databunch(bs=8, epoch_size=43, num_workers=0)
    learn = Learner(data, torch.nn.Sequential(stock.Flatten(), torch.nn.Linear(1, 4)))
    learn.fit_one_cycle(1, callbacks=[keys])
    for dl in data.dls:
        dl.num_workers = 0
    assert not torch.equal(data.one_batch()[0], data.one_batch()[0])
    if classic:
        with pytest.raises(ValueError, match="fix_dl="):
            learn.get_preds(DatasetType.Fix)
        fix_dl = torch.utils.data.DataLoader(lists.train, 8)
        learn.data = ImageDataBunch(data.train_dl.dl, data.valid_dl.dl, fix_dl=fix_dl)
    assert learn.get_preds(DatasetType.Fix)[1].tolist() == lists.train.y.items.tolist()
    learn.lr_find(num_it=7)
    learn.fit_one_cycle(1, callbacks=[keys])
    assert sorted(keys.seen) == list(lists.train.items)


def test_after_training(stock_loading):
    learn = learner()
    assert isinstance(learn.data, ImageDataBunch)
    learn.fit_one_cycle(1)
    learn.data.show_batch(rows=2)
    learn.show_results(rows=2)
    assert len(stock.plt.gcf().axes) == 4
    stock.plt.close("all")
    for ds_type in (DatasetType.Train, DatasetType.Fix):
        assert learn.get_preds(ds_type)[1].tolist() == learn.data.train_ds.y.items.tolist()
    preds, valid = learn.get_preds()[0], learn.data.valid_ds
    assert stock.ClassificationInterpretation.from_learner(learn).confusion_matrix().sum() == 20
    learn.data.add_test(SharedImageList.from_df(valid.inner_df))  # It takes over the `open_fn`
    assert torch.equal(learn.get_preds(DatasetType.Test)[0], preds)
    learn.export()
    loaded = stock.load_learner(".", test=SharedImageList.from_df(valid.inner_df, open_fn=draw), num_workers=0)
    loaded.data.test_ds.x.convert_mode = "L"
    torch.testing.assert_close(loaded.get_preds(DatasetType.Test)[0], preds)
    for one in (learn, loaded):
        word, _, probabilities = one.predict(valid.x[0])
        torch.testing.assert_close(probabilities, preds[0])
        assert str(word) == learn.data.classes[preds[0].argmax()]


def test_an_export_holds_no_rows(stock_loading):
    sizes = []
    for n in (100, 20_000):
        items = SharedItemList.from_df(
            table(n), cols=["score", "size"], open_fn=lambda pair: torch.tensor(pair).float()
        )
        Learner(items.split_from_df().label_from_df().databunch(), torch.nn.Linear(2, 4)).export()
        sizes.append(os.path.getsize("export.pkl"))
    assert abs(sizes[0] - sizes[1]) < 500
    assert str(stock.load_learner(".").predict(torch.ones(2))[0]) in set(table().word)


def memory_of(kind, n=100_000):
    """Python objects that the lists keep, and the MB that a worker gains by reading a tenth of the rows."""
    gc.collect()
    before = sys.getallocatedblocks()
    text = pd.Series([f"{i:0300d}" for i in range(n)], dtype=object)
    df = pd.DataFrame({"text": text, "word": pd.Series([f"word {i % 9}" for i in range(n)], dtype=object)})
    data = kind.from_df(df).split_by_rand_pct(0.01, seed=0).label_from_df().databunch(bs=100, num_workers=1)
    del df, text
    gc.collect()
    objects = sys.getallocatedblocks() - before
    data.train_dl.dl.collate_fn = lambda rows: proc_mb(os.getpid())["Private_Dirty"]
    readings = list(islice(data.train_dl.dl, 100))
    return objects, readings[-1] - readings[0]


@pytest.mark.skipif(not Path("/proc/self/smaps_rollup").exists(), reason="needs Linux")
def test_memory_is_flat_where_stock_grows():
    (our_objects, our_growth), (objects, growth) = (in_child(memory_of, kind) for kind in (SharedItemList, ItemList))
    assert objects > 100_000 and our_objects < 10_000
    assert growth > 15 and our_growth < growth / 4


def test_a_new_loader_obeys_shuffle_and_a_changed_length_is_refused():
    data = label_lists().databunch(bs=8, epoch_size=40, num_workers=0)
    labels = list(data.train_ds.y.items)
    in_order, shuffled = (torch.cat([y for _, y in data.train_dl.new(shuffle=on)]).tolist() for on in (False, True))
    assert in_order == labels != shuffled and sorted(shuffled) == sorted(labels)
    assert len(data.train_dl.new(batch_size=4)) == 10
    data.train_ds.filter_by_func(lambda x, y: y == 0)
    with pytest.raises(ValueError, match="Call `databunch` again"):
        list(data.train_dl)
