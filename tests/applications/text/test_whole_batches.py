"""Batches that are gathered and padded at once, against those that fastai makes text by text."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from doodles import epoch_of
from fastai.text import all as text
from hypothesis import given, settings
from hypothesis import strategies as st
from texts import SPACES, queries

from fastai_memsafe import SharedFrame, safe_dataloaders
from fastai_memsafe.applications.text.language import WholeBatchMaker
from fastai_memsafe.applications.text.padding import PaddingMaker

LABELS = {
    "category": text.CategoryBlock,
    "id": text.RegressionBlock,
    "tags": text.MultiCategoryBlock,
}


def both(df, label=None, backwards=False, seq_len=5, **options):
    """Our loaders and fastai's, in the order of the rows: of a language model, or with `label` of a classifier."""

    def block():
        texts = text.TextBlock.from_df("text", None, not label, seq_len, backwards, 2, tok=SPACES, n_workers=0)
        blocks = (texts, LABELS[label]) if label else (texts,)
        getters = [text.ColReader(name) for name in ("text", label) if name]
        return text.DataBlock(blocks, getters=getters, splitter=text.RandomSplitter(0.4, seed=0))

    options = {"bs": 3, "shuffle": False, "num_workers": 0, **options}
    df = df.assign(tags=[["x", "y"][: row % 3] for row in range(len(df))])
    return safe_dataloaders(block(), df, **options), block().dataloaders(df, **options)


def is_whole(dl):
    return isinstance(dl._batch_maker(), (WholeBatchMaker, PaddingMaker))


def assert_same(ours, stock):
    assert [epoch_of(dl) for dl in ours.loaders] == [epoch_of(dl) for dl in stock.loaders]


@pytest.mark.slow
@settings(max_examples=12)
@given(st.sampled_from([None, *LABELS]), st.booleans(), st.integers(1, 9), st.booleans(), st.integers(0, 3))
def test_any_settings_give_the_batches_of_stock(label, backwards, seq_len, pad_first, pad_idx):
    padding = {"before_batch": text.Pad_Chunk(pad_idx, pad_first, seq_len)} if label else {}
    df = queries(20).assign(category=["a", "b"] * 10)
    ours, stock = both(df, label, backwards, seq_len, **padding)
    assert is_whole(ours.train) and is_whole(ours.valid)
    assert_same(ours, stock)


class Masks(text.Transform):
    def encodes(self, x: text.TensorText):
        return x.clamp(max=9)


class SwapsLabels(text.Transform):
    def encodes(self, x: text.TensorCategory):
        return 1 - x


class PadsWithZeros(text.Pad_Chunk):
    def before_call(self, samples):
        super().before_call(samples)
        self.pad_idx = 0


@pytest.mark.parametrize(
    "label, hooks",
    [
        (None, {"after_item": Masks()}),
        (None, {"before_batch": lambda samples: samples[::-1]}),
        ("category", {"after_item": Masks()}),
        ("category", {"after_item": SwapsLabels()}),
        ("category", {"before_batch": [text.Pad_Chunk(), Masks()]}),
        ("category", {"before_batch": PadsWithZeros()}),
        ("category", {"before_batch": text.pad_input}),
        ("category", {"create_batch": lambda samples: text.fa_collate(samples[::-1])}),
    ],
)
def test_a_users_transforms_are_honoured(label, hooks):
    ours, stock = both(queries(15), label)
    usual = epoch_of(ours.valid)
    ours, stock = (dls.valid.new(**hooks) for dls in (ours, stock))
    assert epoch_of(ours) == epoch_of(stock) != usual


@pytest.mark.parametrize("label", [None, "category"])
def test_a_vocabulary_that_is_changed_between_passes_is_followed(label):
    ours, stock = both(queries(15), label)
    before = epoch_of(ours.valid)
    for dls in (ours, stock):
        dls.valid_ds.tls[0].numericalize.o2i["xxbos"] = 7
    assert epoch_of(ours.valid) == epoch_of(stock.valid.new()) != before


@pytest.mark.parametrize("label", [None, "category"])
def test_pickled_loaders_which_have_only_the_strings_give_the_same(label):
    ours, stock = both(queries(15), label)
    ours = pickle.loads(pickle.dumps(ours))
    assert is_whole(ours.valid)
    assert_same(ours, stock)


@pytest.mark.parametrize("label, backwards", [(None, False), (None, True), ("category", True)])
def test_tokens_too_many_to_map_give_the_same(label, backwards, monkeypatch):
    monkeypatch.setattr("fastai_memsafe.core.storage.pages.StoreFile.may_map", lambda file, extent: False)
    assert_same(*both(queries(15), label, backwards))


def test_a_column_of_the_users_own_tokens_and_a_test_set_without_labels():
    df = queries(15).assign(text=lambda df: df.text.str.split())

    def block():
        blocks = (text.TextBlock(text.Tokenizer(SPACES), min_freq=1), text.CategoryBlock)
        getters = [text.ColReader("text"), text.ColReader("category")]
        return text.DataBlock(blocks, getters=getters, splitter=text.RandomSplitter(0.4, seed=0))

    ours = safe_dataloaders(block(), SharedFrame(df)[::-1], bs=3, num_workers=0)
    stock = block().dataloaders(df[::-1], bs=3, num_workers=0)
    assert is_whole(ours.test_dl(df)) and epoch_of(ours.valid) == epoch_of(stock.valid)
    assert epoch_of(ours.test_dl(df)) == epoch_of(stock.test_dl(df))


@pytest.mark.filterwarnings("ignore:Item")
def test_a_row_with_an_unknown_label_is_skipped_with_its_text():
    ours, _ = both(queries(15), "category")
    rows = pd.DataFrame({"text": [["w1"] * 3, ["w2"] * 2, ["w3"]], "category": ["a", "unknown", "b"]})
    dl = ours.test_dl(rows, with_labels=True, on_bad_item="skip")
    ((x, y),) = list(dl)
    w1, w3 = (ours.vocab[0].index(token) for token in ("w1", "w3"))
    assert is_whole(dl) and (x.tolist(), y.tolist()) == ([[w1] * 3, [w3, 1, 1]], [0, 1])


@pytest.mark.parametrize("label", [None, "category"])
def test_a_batch_is_the_loops_own(label):
    ours, _ = both(queries(15), label)
    expected = epoch_of(ours.valid)
    for x, y in ours.valid:
        assert x.is_contiguous() and y.is_contiguous() and x.dtype == torch.int64
        assert not np.shares_memory(x.numpy(), y.numpy())
        x.zero_()
    assert epoch_of(ours.valid) == expected


@pytest.mark.slow
def test_a_spawned_worker_gives_the_same():
    ours, stock = both(queries(15), "category")
    assert epoch_of(ours.valid.new(num_workers=1, multiprocessing_context="spawn")) == epoch_of(stock.valid)
