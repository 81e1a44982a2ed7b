"""Text classifiers, against stock fastai."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from doodles import epoch_of
from fastai.text import all as text
from places import ROOT
from texts import SPACES, queries, write_folder

from fastai_memsafe import SafeTextDataLoaders, SharedFrame, WorkerError, safe_dataloaders, write_preds


def text_block(columns="text", **kwargs):
    blocks = (text.TextBlock.from_df(columns, **kwargs), text.CategoryBlock)
    getters = [text.ColReader("text"), text.ColReader("category")]
    return text.DataBlock(blocks, getters=getters, splitter=text.RandomSplitter(seed=0))


def assert_same_text_loaders(ours, stock):
    assert ours.vocab[0] == stock.vocab[0] and list(ours.vocab[1]) == list(stock.vocab[1])
    assert all(ours.train_ds[i][0].tolist() == stock.train_ds[i][0].tolist() for i in range(0, len(stock.train_ds), 7))
    assert epoch_of(ours.valid) == epoch_of(stock.valid)


@pytest.mark.slow
def test_text_matches_stock():
    options = {"columns": ["title", "text"], "tok": text.BaseTokenizer(), "n_workers": 1}
    ours = safe_dataloaders(text_block(**options), queries(1300), bs=16, num_workers=1)
    options["n_workers"] = 0
    assert_same_text_loaders(ours, text_block(**options).dataloaders(queries(1300), bs=16, num_workers=0))
    assert sorted(ours.train.get_idxs()) == list(range(1040)) and list(ours.train.get_idxs()) == list(
        ours.train.get_idxs()
    )
    tokens = torch.cat([x.flatten() for x, _ in ours.train])
    assert (tokens == 1).float().mean() < 0.1


def test_stock_loaders_give_the_same_on_a_frame():
    def stock(rows):
        return text_block(["title", "text"], tok=SPACES, n_workers=0).dataloaders(rows, bs=16, num_workers=0)

    assert_same_text_loaders(stock(SharedFrame(queries(120))), stock(queries(120)))


@pytest.mark.slow
def test_stock_loaders_take_a_frame_whichever_package_is_imported_first():
    code = """
import os, sys, matplotlib.pyplot, pandas, scipy.stats, sklearn.metrics, torch  # Once for both orders
is_fastai_first = os.fork() == 0
if is_fastai_first:
    import fastai.text.core
from fastai_memsafe import SharedFrame
rows = SharedFrame(pandas.DataFrame(dict(query=["my card"])))
assert ("fastai" in sys.modules) == is_fastai_first
from fastai.text.all import *
assert TfmdLists(rows, [ColReader("text"), Tokenizer.from_df("query", BaseTokenizer())])[0] == ["xxbos", "my", "card"]
os._exit(0 if is_fastai_first else os.waitstatus_to_exitcode(os.wait()[1]))
"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_constructors_take_a_splitter():
    options = {"label_col": "category", "tok_tfm": SPACES, "splitter": text.EndSplitter(0.1), "bs": 4, "num_workers": 0}
    queries(40).to_csv("labels.csv", index=False)
    for dls in (SafeTextDataLoaders.from_df(queries(40), **options), SafeTextDataLoaders.from_csv(".", **options)):
        assert list(dls.valid.items["id"]) == [36, 37, 38, 39]
    with pytest.raises(TypeError, match="Pass one of them"):
        SafeTextDataLoaders.from_df(queries(40), valid_col="id", **options)


@pytest.mark.slow
def test_banking77_matches_stock(real_data):
    file = real_data / "banking77" / "train.csv"
    ours = safe_dataloaders(text_block(n_workers=1), SharedFrame.from_files(file), num_workers=0)
    assert_same_text_loaders(ours, text_block(n_workers=0).dataloaders(pd.read_csv(file), num_workers=0))
    assert len(ours.vocab[1]) == 77


@pytest.mark.slow
def test_a_text_classifier_trains_and_predicts_as_on_stock_loaders():
    df, options = queries(120), {"tok": text.BaseTokenizer(), "n_workers": 0, "min_freq": 1}
    config = {**text.awd_lstm_clas_config, "emb_sz": 8, "n_hid": 8, "n_layers": 1}
    loaders = (
        safe_dataloaders(text_block(**options), df, bs=8),
        text_block(**options).dataloaders(df, bs=8, num_workers=0),
    )
    ours, stock = (text.text_classifier_learner(dls, text.AWD_LSTM, config=config, pretrained=False) for dls in loaders)
    ours.fit(1)
    stock.model.load_state_dict(ours.model.state_dict())
    assert torch.equal(ours.get_preds()[0], stock.get_preds()[0])
    assert torch.equal(ours.predict("w1 Card")[2], stock.predict("w1 Card")[2])
    expected = stock.get_preds(dl=stock.dls.test_dl(df))[0]
    assert torch.equal(ours.get_preds(dl=ours.dls.test_dl(df))[0], expected)
    written = pd.read_csv(write_preds(ours, ours.dls.test_dl(df, bs=1), "out.csv", id_col="id"))
    assert written["id"].tolist() == list(range(120))
    assert np.allclose(written[["a", "b"]].iloc[7], stock.predict(df.text[7])[2])
    ours.dls.show_batch(max_n=2)


@pytest.mark.usefixtures("forking")
@pytest.mark.filterwarnings("ignore::pandas.errors.ParserWarning")
@pytest.mark.parametrize("options", [{}, {"backwards": True, "seq_len": 4}, {"valid_col": "held", "text_col": [0, 2]}])
def test_from_df(options):
    df = queries(60)[["text", "category", "title"]].assign(held=np.arange(60) % 4 == 0)
    options = {"tok_tfm": SPACES, "seed": 1, "bs": 8, "num_workers": 0, **options}
    stock = text.TextDataLoaders.from_df(df, **options)
    assert_same_text_loaders(SafeTextDataLoaders.from_df(SharedFrame(df), **options), stock)
    df.to_csv("labels.csv", index=False)
    ours = SafeTextDataLoaders.from_csv(".", epoch_size=16, **options)
    assert_same_text_loaders(ours, stock)
    assert len(ours.train) == 2


@pytest.mark.parametrize("options", [{"valid": "test"}, {"valid_pct": 0.3, "seed": 2}])
def test_from_folder(options, monkeypatch):
    path = write_folder()
    options = {"tok_tfm": SPACES, "bs": 4, "num_workers": 0, **options}
    with monkeypatch.context() as patched:
        patched.delattr("fastai.text.core.parallel_tokenize")  # It fails with some versions of fastcore.
        ours = SafeTextDataLoaders.from_folder(path, **options)
    assert [folder.name for folder in path.parent.iterdir()] == [path.name]
    text.tokenize_folder(path, tok=SPACES, n_workers=0)  # With workers, fastai's ties fall by who finishes first.
    stock = text.TextDataLoaders.from_folder(path, **options)
    assert_same_text_loaders(ours, stock)
    assert list(ours.valid.items["path"]) == list(stock.valid.items) and ours.path == path
    files = text.get_text_files(path / "test")
    assert epoch_of(ours.test_dl(files, with_labels=True)) == epoch_of(stock.test_dl(files, with_labels=True))


def test_a_file_in_another_encoding_is_named_and_can_be_read():
    path = write_folder()
    (path / "train" / "a" / "old.txt").write_bytes("café café w1 café".encode("cp1252"))
    options = {"valid": "test", "tok_tfm": SPACES, "bs": 4, "num_workers": 0}
    with pytest.raises(ValueError, match=r"old\.txt is not utf8 .* encoding="):
        SafeTextDataLoaders.from_folder(path, **options)
    assert "café" in SafeTextDataLoaders.from_folder(path, encoding="cp1252", **options).vocab[0]
    with pytest.raises(ValueError, match=r"no \.txt file in the folders 'train' and 'valid'"):
        SafeTextDataLoaders.from_folder(path / "test", **{**options, "valid": "valid"})


@pytest.mark.skipif(pd.__version__ < "3", reason="older pandas turns a missing text into a word, for fastai too")
def test_a_missing_text_names_its_row():
    df = queries(40)
    df.loc[33, "text"] = None
    with pytest.raises(ValueError, match="Row 33 has no text in the column 'text'"):
        safe_dataloaders(text_block(tok=SPACES), df)
    rows = SharedFrame(df)
    assert len(safe_dataloaders(text_block(tok=SPACES), rows[rows["text"].notna()], bs=4).train_ds) == 32


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_arguments_of_a_sorted_loader():
    def orders(build, **kwargs):
        dls = build(text_block(tok=SPACES, n_workers=0), queries(40), bs=4, num_workers=0, shuffle=False, **kwargs)
        return [list(dl.get_idxs()) for dl in (*dls.loaders, dls.valid.new(bs=2))]

    known = [{"res": np.arange(32) % 5}, {"val_res": np.arange(8) % 3}]
    for kwargs in ({"seq_len": 72}, {"dl_kwargs": known}):
        assert orders(safe_dataloaders, **kwargs) == orders(text.DataBlock.dataloaders, **kwargs)
    shortest_first = orders(safe_dataloaders, sort_func=lambda sample: -len(sample[0]) / 100)
    assert shortest_first[0] == orders(text.DataBlock.dataloaders, sort_func=lambda sample: -len(sample[0]) / 100)[0]
    with pytest.raises(ValueError, match="seq_len=9 would be ignored"):
        orders(safe_dataloaders, seq_len=9)
    safe_dataloaders(text_block(tok=SPACES, seq_len=9), queries(40), bs=4, seq_len=9)
    own_padding = {"before_batch": text.Pad_Chunk(seq_len=9), "tok_tfm": SPACES, "bs": 4}
    SafeTextDataLoaders.from_df(queries(40), label_col="category", **own_padding)
    with pytest.raises(ValueError, match="val_res"):
        orders(safe_dataloaders, res=range(32))


class DropsUnknown(text.Transform):
    def encodes(self, x: text.TensorText):
        return x[x != 0]


def test_texts_are_predicted_in_the_order_of_their_lengths_after_item_transforms():
    def block():
        dblock = text_block(tok=SPACES, n_workers=0)
        dblock.item_tfms.append(DropsUnknown())
        return dblock

    df, texts = queries(40), ["new " * 9, "w1 w2 w3", "w1 new new new"]
    ours, stock = (make(block(), df, bs=4, num_workers=0) for make in (safe_dataloaders, text.DataBlock.dataloaders))
    assert epoch_of(ours.valid) == epoch_of(stock.valid)
    assert epoch_of(ours.test_dl(texts)) == epoch_of(stock.test_dl(texts))


@pytest.mark.filterwarnings("ignore:Item")
def test_raw_texts_are_measured_once_and_a_bad_one_is_named_or_skipped():
    dls = safe_dataloaders(text_block(tok=SPACES), queries(40), bs=4, num_workers=0)
    texts = ["w1", "w1 w2 w3", 5, "w1 w2"]
    with pytest.raises(WorkerError, match="Item 2"):
        list(dls.test_dl(texts))
    dl = dls.test_dl(texts, on_bad_item="skip")
    assert list(dl.get_idxs()) == [1, 3, 0, 2] and dl.skipped == [2]
    dl.dataset.tls[0].items[0] = "w1 " * 9
    assert list(dl.new(bs=2).get_idxs()) == [1, 3, 0, 2]


def test_a_classifiers_batches_can_be_weighted_and_are_still_sorted():
    df = queries(300).assign(weight=lambda df: df.category == "a")
    dls = safe_dataloaders(text_block(tok=SPACES), df, bs=4, weights="weight", num_workers=0)
    batches = list(dls.train)
    assert {int(label) for _, y in batches for label in y} == {0}
    assert (torch.cat([x.flatten() for x, _ in batches]) == 1).float().mean() < 0.1


class LearnsItsPieces:
    """As SentencePiece does. Its tokens hold spaces, which fastai's last rule replaces."""

    def setup(self, texts, rules):
        self.width = 2 + len(texts) % 2 + sum(len(text.compose(*rules)(one)) for one in texts) % 3

    def __call__(self, texts):
        return ([one[i : i + self.width] for i in range(0, len(one), self.width)] for one in texts)


def test_a_tokenizer_that_learns_from_the_texts():
    ours, stock = (text_block(tok=LearnsItsPieces(), n_workers=0) for _ in range(2))
    ours = safe_dataloaders(ours, queries(40), bs=4, num_workers=0)
    assert_same_text_loaders(ours, stock.dataloaders(queries(40), bs=4, num_workers=0))
    assert any("▁" in token for token in ours.vocab[0])
