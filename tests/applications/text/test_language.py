"""Language models, against stock fastai."""

import os
import signal
from itertools import islice
from pathlib import Path

import pytest
import torch
from doodles import describe, epoch_of
from fastai.text import all as text
from hypothesis import given
from hypothesis import strategies as st
from texts import SPACES, language_learner, queries, write_folder

from fastai_memsafe import SafeTextDataLoaders, SharedFrame, WorkerError, safe_dataloaders
from fastai_memsafe.applications.text import corpus as language_corpus
from fastai_memsafe.applications.text.language import SafeLMDL
from fastai_memsafe.core.storage.selection import Span

OPTIONS = {"is_lm": True, "tok_tfm": SPACES, "seed": 0, "bs": 4, "seq_len": 7, "num_workers": 0}


def numbered_texts(lengths):
    """Each token is its own position in the corpus."""
    return list(torch.arange(sum(lengths)).split(lengths))


def strips(batches):
    return torch.cat([x for x, _ in batches], dim=1).as_subclass(torch.Tensor)


def assert_same_loaders(ours, stock):
    assert ours.vocab == stock.vocab and [len(dl) for dl in ours.loaders] == [len(dl) for dl in stock.loaders]
    assert epoch_of(ours.valid) == epoch_of(stock.valid)
    assert epoch_of(ours.train.new(shuffle=False)) == epoch_of(stock.train.new(shuffle=False))


@pytest.mark.slow
@given(st.lists(st.integers(0, 12), min_size=1, max_size=12), st.integers(1, 4), st.integers(1, 9))
def test_any_texts_give_the_batches_of_stock(lengths, bs, seq_len):
    texts = numbered_texts([bs + 1, *lengths])
    ours, stock = (kind(texts, bs=bs, seq_len=seq_len, num_workers=0) for kind in (SafeLMDL, text.LMDataLoader))
    assert (len(ours), ours.n) == (len(stock), stock.n) and epoch_of(ours) == epoch_of(stock)
    assert describe(ours.create_item(ours.n - 1)) == describe(stock.create_item(stock.n - 1))


@given(st.lists(st.integers(1, 12), min_size=6, max_size=30), st.integers(1, 4), st.integers(1, 9), st.integers(0, 9))
def test_each_slot_continues_its_text(lengths, bs, seq_len, seed):
    texts = numbered_texts(lengths)
    batches = list(SafeLMDL(texts, bs, True, 0, seq_len=seq_len, seed=seed))
    stream, targets = strips(batches).flatten().tolist(), torch.cat([y for _, y in batches], 1).flatten().tolist()
    assert targets[:-1] == stream[1:] and len(set(stream)) == len(stream) == (sum(lengths) - 1) // bs * bs
    firsts, lasts = ({int(tokens[end]) for tokens in texts} for end in (0, -1))
    assert all(b in firsts if a in lasts else b == a + 1 for a, b in zip(stream, targets, strict=True))


@pytest.mark.usefixtures("forking")
@pytest.mark.parametrize("backwards", [False, True])
def test_a_frame_matches_stock_and_is_read_from_the_store(backwards, monkeypatch):
    stock = text.TextDataLoaders.from_df(queries(30), backwards=backwards, **OPTIONS)
    monkeypatch.delattr("fastai.text.core.parallel_tokenize")  # It fails with some versions of fastcore.
    monkeypatch.delattr(language_corpus.DatasetTexts, "__init__")
    assert_same_loaders(SafeTextDataLoaders.from_df(SharedFrame(queries(30)), backwards=backwards, **OPTIONS), stock)


def test_a_folder_matches_stock_and_is_read_from_the_store(monkeypatch):
    monkeypatch.delattr(language_corpus.DatasetTexts, "__init__")
    path, options = write_folder(), {**OPTIONS, "valid_pct": 0.25, "seq_len": 30}
    text.tokenize_folder(path, tok=SPACES, n_workers=0)  # With workers, fastai's ties fall by who finishes first.
    stock = text.TextDataLoaders.from_folder(path, **options)
    assert_same_loaders(SafeTextDataLoaders.from_folder(path, **options), stock)
    block = text.TextBlock.from_folder(path, is_lm=True, tok=SPACES)
    dblock = text.DataBlock(block, get_items=text.get_text_files, splitter=text.RandomSplitter(0.25, seed=0))
    assert_same_loaders(safe_dataloaders(dblock, path, bs=4, seq_len=30, num_workers=0), stock)


def test_short_epochs_go_on_through_the_passes():
    texts = numbered_texts([5, 9, 2, 30, 11, 4] * 2)
    whole = SafeLMDL(texts, 3, True, 0, seq_len=6, seed=1)
    passes = [epoch_of(whole) for _ in range(2)]
    assert len(whole) == 7 and passes[0] != passes[1]
    for drop_last, batches in ((True, 2), (False, 3)):
        short = SafeLMDL(texts, 3, True, 0, seq_len=6, seed=1, epoch_size=8, drop_last=drop_last)
        assert len(short) == batches
        assert [batch for _ in range(4) for batch in epoch_of(short)] == [*passes[0], *passes[1]][: 4 * batches]


@pytest.mark.filterwarnings("ignore:Loader worker", "ignore:.*loader workers")
def test_workers_give_the_same_batches_even_if_one_dies():
    parent = os.getpid()

    def dies_once(samples):
        if os.getpid() != parent and not Path("died").exists():
            Path("died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return samples

    def epochs(workers):
        text.set_seed(0)
        dls = SafeTextDataLoaders.from_df(queries(30), before_batch=dies_once, **{**OPTIONS, "num_workers": workers})
        return epoch_of(dls.train), epoch_of(dls.train)

    assert epochs(0) == epochs(2) and Path("died").exists()


def test_a_state_seeks_to_its_batch_also_with_another_batch_size():
    texts = numbered_texts([7, 20, 3, 11] * 4)
    dl, restored, wider = (SafeLMDL(texts, bs, True, 0, seq_len=5) for bs in (2, 2, 4))
    list(dl)
    batches = iter(dl)
    list(islice(batches, 6))
    restored.load_state_dict(dl.state_dict())
    wider.go_on_from(dl.state_dict())
    assert epoch_of(restored) == epoch_of(batches) and epoch_of(restored) == epoch_of(dl)
    assert len(list(wider)) == len(wider) - 3 and len(set(strips(list(wider)).flatten().tolist())) == 160
    with pytest.raises(ValueError, match="seq_len=5"):
        dl.new(seq_len=6).load_state_dict(dl.state_dict())


class Unsteady(list):
    def __getitem__(self, index):
        if index == 2:
            raise OSError("cannot read")
        return super().__getitem__(index)


@pytest.mark.filterwarnings("ignore:Item")
def test_a_bad_text_is_named_or_left_out():
    texts = Unsteady(numbered_texts([3, 3, 3, 4]))
    with pytest.raises(WorkerError, match="Item 2"):
        list(SafeLMDL(texts, 1, num_workers=0))
    dl = SafeLMDL(texts, 3, num_workers=0, seq_len=2, on_bad_item="skip")
    assert strips(list(dl)).tolist() == [[0, 1, 2], [3, 4, 5], [9, 10, 11]] and dl.skipped == [2]
    with pytest.raises(WorkerError, match="has 4 tokens, where 5"):
        list(SafeLMDL(numbered_texts([3, 4]), 1, num_workers=0, lens=[3, 5]))


@pytest.mark.parametrize(
    "argument", [{"weights": "id"}, {"balance_by": "category"}, {"n": 5}, {"seq_len": 0}, {"fast_images": True}]
)
def test_what_a_language_model_cannot_honour_is_named(argument):
    with pytest.raises((TypeError, ValueError), match=next(iter(argument))):
        SafeTextDataLoaders.from_df(queries(10), **{**OPTIONS, **argument})


def test_too_little_text_is_named():
    with pytest.raises((WorkerError, ValueError), match="cannot fill 500 slots"):
        SafeTextDataLoaders.from_df(queries(10), **{**OPTIONS, "bs": 500})


def written(learn):
    torch.manual_seed(0)
    return learn.predict("w1 Card", 4, no_bar=True)


@pytest.mark.slow
@pytest.mark.usefixtures("forking")
@pytest.mark.filterwarnings("ignore:.*pickle")
def test_a_learner_trains_validates_writes_and_exports_as_on_stock_loaders():
    df = queries(30).assign(title="a secret")
    ours, stock = (
        language_learner(kind.from_df(df, **OPTIONS)) for kind in (SafeTextDataLoaders, text.TextDataLoaders)
    )
    ours.dls.show_batch(max_n=2)
    ours.fit(1)
    stock.model.load_state_dict(ours.model.state_dict())
    assert ours.validate() == stock.validate() and written(ours) == written(stock)
    assert describe(ours.get_preds(reorder=False)) == describe(stock.get_preds(reorder=False))
    assert ours.validate(dl=ours.dls.test_dl(df)) == stock.validate(dl=stock.dls.test_dl(df))
    ours.export()
    assert written(text.load_learner("export.pkl")) == written(stock)
    assert b"a secret" not in Path("export.pkl").read_bytes()


def test_datasets_that_are_split_already():
    texts = numbered_texts([9, 8, 8])
    options = {"dl_type": text.LMDataLoader, "bs": 2, "seq_len": 3, "num_workers": 0}
    ours = SafeTextDataLoaders.from_dsets(texts, texts[:2], epoch_size=2, **options)
    assert epoch_of(ours.valid) == epoch_of(text.DataLoaders.from_dsets(texts, texts[:2], **options).valid)
    assert len(ours.train) == 1


@pytest.mark.filterwarnings("ignore:Item")
def test_another_split_is_measured_again_and_forgets_what_was_skipped():
    def ids(number):
        return torch.full((2 + number % 2,), 6 // number)

    lists = text.TfmdLists([1, 0, 2, 3, 6], ids, do_setup=False)
    options = {"dl_type": text.LMDataLoader, "bs": 1, "shuffle": False, "on_bad_item": "skip", "num_workers": 0}
    dl = safe_dataloaders(lists, splitter=text.IndexSplitter([3, 4]), **options).train
    assert strips(list(dl)).tolist() == [[6, 6, 6, 3]] and dl.skipped == [1]
    dl.dataset.take_splits([Span(range(2, 5)), Span(range(2))])
    assert strips(list(dl)).tolist() == [[3, 3, 2, 2, 2, 1]] and dl.skipped == []


def test_a_transform_that_is_added_after_a_pass_is_applied():
    def windows(has_passed):
        dls = SafeTextDataLoaders.from_df(queries(30), **OPTIONS)
        before = epoch_of(dls.valid) if has_passed else None
        dls.valid_ds.tls[0].tfms.add(text.Transform(text.reverse_text, order=99))
        return before, epoch_of(dls.valid)

    forwards, backwards = windows(has_passed=True)
    assert forwards != backwards == windows(has_passed=False)[1]
