import io
import random
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from doodles import describe, draw, epoch_of, image_block, jitter, small_cnn, table
from fastai.vision import all as fa
from fastai.vision.all import CategoryBlock, ColReader, DataBlock, Learner, RegressionBlock, Transform, TransformBlock
from hypothesis import given
from hypothesis import strategies as st

from fastai_memsafe import SafeColSplitter, SafeDL, SharedFrame, safe_dataloaders
from fastai_memsafe.core.order.randomness import own_randomness
from fastai_memsafe.data.batches.fast_path import DataBlockMaker, default_maker
from fastai_memsafe.data.batches.plain import PlainMaker


def annotated(row: pd.Series):
    return row["score"] * 2


class Doubling(fa.Categorize):
    def encodes(self, o):
        return fa.TensorCategory(2 * self.vocab.o2i[o])


SCORE = {"get_x": ColReader("score")}
BLOCKS = {
    "image": lambda: {
        "blocks": (fa.ImageBlock(fa.PILImageBW), CategoryBlock),
        "get_x": draw,
        "get_y": ColReader("word"),
    },
    "resized": lambda: {**BLOCKS["image"](), "item_tfms": fa.Resize(6, method="squish")},
    "unsorted": lambda: {
        "blocks": (RegressionBlock, CategoryBlock(sort=False, add_na=True)),
        **SCORE,
        "get_y": ColReader(1),
    },
    "numbers": lambda: {"blocks": (RegressionBlock, CategoryBlock), **SCORE, "get_y": ColReader("is_valid")},
    "affixed": lambda: {"blocks": (RegressionBlock, CategoryBlock), **SCORE, "get_y": ColReader("word", "<", ">")},
    "lambda": lambda: {"blocks": (RegressionBlock, CategoryBlock), "get_x": annotated, "get_y": lambda r: r.word[0]},
    "multi": lambda: {
        "blocks": (RegressionBlock, fa.MultiCategoryBlock),
        **SCORE,
        "get_y": ColReader("tags", label_delim=" "),
    },
    "columns": lambda: {"blocks": (RegressionBlock, RegressionBlock), **SCORE, "get_y": ColReader(["score", "score"])},
    "subclass": lambda: {"blocks": (RegressionBlock, TransformBlock(Doubling())), **SCORE, "get_y": ColReader("word")},
    "three": lambda: {
        "blocks": (CategoryBlock, TransformBlock, CategoryBlock),
        "getters": [ColReader("word"), lambda r: {"id": r.name, "score": r.score}, ColReader("is_valid")],
    },
}


@pytest.mark.parametrize("name", BLOCKS)
def test_same_vocabulary_and_batches_as_stock(name):
    df, options = table(), {"bs": 16, "shuffle": False, "num_workers": 0}
    df.loc[0, "word"] = df.loc[1, "word"]
    df.index = df.index[::-1]
    blocks = [DataBlock(**BLOCKS[name](), splitter=fa.RandomSplitter(seed=1)) for _ in range(3)]
    stock = blocks[0].dataloaders(df, **options)
    for ours in (safe_dataloaders(blocks[1], df, **options), safe_dataloaders(blocks[2], SharedFrame(df), **options)):
        assert type(ours) is fa.DataLoaders and isinstance(default_maker(ours.train), DataBlockMaker)
        assert repr(getattr(ours, "vocab", None)) == repr(getattr(stock, "vocab", None))
        assert getattr(ours, "c", None) == getattr(stock, "c", None) and ours.n_inp == stock.n_inp
        assert describe(ours.train_ds[3]) == describe(stock.train_ds[3])
        assert [epoch_of(dl) for dl in ours.loaders] == [epoch_of(dl) for dl in stock.loaders]


def test_a_shared_frame_as_the_source_of_stock_loaders():
    def batches(source):
        dblock = image_block(splitter=fa.RandomSplitter(seed=1))
        return epoch_of(dblock.dataloaders(source, bs=16, shuffle=False, num_workers=1).train)

    assert batches(SharedFrame(table())) == batches(table())


@pytest.mark.parametrize(
    "splitter",
    [
        fa.ColSplitter(),
        fa.ColSplitter("word", on=["cat", "map"]),
        fa.ColSplitter(1, on="cat"),
        fa.IndexSplitter([5, 1, 9]),
        fa.EndSplitter(),
        fa.MaskSplitter(np.arange(120) % 7 == 0),
        fa.TrainTestSplitter(random_state=0),
        fa.RandomSubsetSplitter(0.3, 0.1, seed=0),
    ],
)
def test_fastai_splitters_give_their_usual_rows(splitter):
    dblock = DataBlock((RegressionBlock, RegressionBlock), getters=[ColReader("score")] * 2, splitter=splitter)
    dls = safe_dataloaders(dblock, SharedFrame(table()), bs=4)
    assert [list(dl.items.index) for dl in dls.loaders] == [list(split) for split in splitter(table())]


def test_the_vocabulary_comes_from_training_rows():
    dls = safe_dataloaders(image_block(splitter=SafeColSplitter("word", on="map")), table(), bs=4, num_workers=0)
    assert "map" not in dls.vocab and len(dls.vocab) == 3
    with pytest.raises(RuntimeError, match="Label 'map' was not included"):
        dls.valid.one_batch()


class Noise(Transform):
    def encodes(self, x: torch.Tensor):
        return jitter(x) if x.is_floating_point() else x


class TrainOnly(Transform):
    split_idx = 0

    def encodes(self, x: fa.TensorBase) -> fa.TensorImage:
        return x + 1


class Sometimes(fa.RandTransform):
    def encodes(self, x: fa.TensorCategory):
        return x + 10


class Swap(fa.ItemTransform):
    def encodes(self, sample):
        return sample[::-1]


def skip_some(x):
    if random.random() < 0.2:
        raise fa.SkipItemException
    return x


def as_base(x: torch.Tensor):
    return fa.TensorBase(x)


@given(
    st.lists(st.sampled_from([Noise(), TrainOnly(), skip_some, as_base, lambda x: (x, x)]), max_size=3, unique=True),
    st.lists(st.sampled_from([Noise(), TrainOnly(), Sometimes(0.5), Swap(), skip_some]), max_size=2, unique=True),
    st.sampled_from([ColReader("word"), lambda row: row.word]),
    st.integers(0, 1),
    st.lists(st.integers(0, 23), min_size=1, max_size=9),
)
def test_the_fast_path_equals_the_plain_one(type_tfms, item_tfms, get_y, split, indices):
    x_block = TransformBlock([lambda score: torch.tensor([float(score)]), *type_tfms])
    dblock = DataBlock((x_block, CategoryBlock), get_x=ColReader("score"), get_y=get_y, item_tfms=item_tfms)
    random.seed(0)
    dl = safe_dataloaders(dblock, table(), bs=4, seed=0)[split]
    dl.before_iter()
    with own_randomness(1):
        maker = default_maker(dl)
        fast = maker.make(np.array(indices), [view.rows.take(np.array(indices)) for view in maker.views], [0])
    with own_randomness(1):
        plain = PlainMaker(dl).make(np.array(indices), [], [0])
    assert describe(fast) == describe(plain)


def ids_of(dl):
    return [int(i) for batch in dl for i in batch]


def test_fixed_epochs_lose_no_row_to_drop_last():
    dl = SafeDL(list(range(96)), bs=8, shuffle=True, drop_last=True, epoch_size=37, num_workers=0)
    assert len(dl) == 4 and sorted(i for _ in range(3) for i in ids_of(dl)) == list(range(96))


def test_looking_uses_up_no_epoch():
    def build():
        dblock = image_block(batch_tfms=[fa.Normalize(), fa.Brightness(p=1)])
        return safe_dataloaders(dblock, table(), bs=8, epoch_size=32, seed=0, num_workers=0)

    dls = build()
    learn = Learner(dls, small_cnn())
    assert describe(dls.one_batch()) != describe(dls.one_batch())
    dls.show_batch(max_n=2)
    dls.show_batch(max_n=2, unique=True)
    learn.lr_find(num_it=12, show_plot=False, suggest_funcs=None)
    assert len(learn.get_preds(ds_idx=0)[0]) == 96
    untouched = build()
    assert [epoch_of(dls.train) for _ in range(2)] == [epoch_of(untouched.train) for _ in range(2)]


def test_batches_and_the_callers_randomness_ignore_the_worker_count():
    def run(workers):
        torch.manual_seed(0)
        dblock = image_block(item_tfms=fa.RandomResizedCrop(8), batch_tfms=fa.aug_transforms())
        dls = safe_dataloaders(dblock, table(), bs=8, num_workers=workers)
        return epoch_of(dls.train), epoch_of(dls.train), torch.rand(1).item()

    alone = run(0)
    assert alone == run(1) == run(2) and alone[0] != alone[1]


def test_loader_state_seeks_to_its_batch():
    loaded = []
    dl, restored = (SafeDL(range(50), 5, True, 0, after_item=lambda i: loaded.append(i) or i) for _ in range(2))
    batches = iter(dl)
    next(batches), next(batches)
    restored.load_state_dict(dl.state_dict())
    expected = ids_of(batches)
    loaded.clear()
    assert ids_of(restored) == expected == loaded and ids_of(restored) == ids_of(dl)


def test_validation_arguments_apply_to_validation():
    dls = safe_dataloaders(image_block(), table(), bs=8, val_bs=5, epoch_size=16, val_num_workers=0, num_workers=1)
    assert [(dl.bs, len(dl), dl.fake_l.num_workers) for dl in dls.loaders] == [(8, 2, 1), (5, 5, 0)]


@pytest.mark.parametrize(
    "argument",
    [
        {"epoch_sise": 8},
        {"multiprocessing_context": "thread"},
        {"shuffle_fn": sorted},
        {"epoch_size": 3},
        {"on_bad_item": "ignore"},
        {"max_worker_ram": "lots"},
        {"stall_seconds": 0},
        {"num_workers": -1},
        {"n": 1000},
    ],
)
def test_arguments_that_cannot_be_honoured_are_errors(argument):
    with pytest.raises((TypeError, ValueError), match=next(iter(argument))):
        safe_dataloaders(image_block(), table(), bs=8, **argument)


def test_an_iterator_is_refused_by_name():
    with pytest.raises(TypeError, match="torch's IterableDataset"):
        SafeDL(iter(range(5)))


def test_state_after_a_break_is_where_the_loop_left_off():
    dl, restored = (SafeDL(range(50), 5, True, 0) for _ in range(2))
    seen = ids_of(islice(dl, 4))
    restored.load_state_dict(dl.state_dict())
    assert sorted(seen + ids_of(restored)) == list(range(50))


def test_another_batch_size_carries_on_through_the_rows():
    dl = SafeDL(range(130), 10, True, 0, epoch_size=50, drop_last=True)
    seen, larger = ids_of(dl), dl.new(bs=20)
    assert sorted(seen + ids_of(larger) + ids_of(larger)) == list(range(130))
    larger.bs = 64
    with pytest.raises(ValueError, match="less than one batch"):
        ids_of(larger)


def test_epoch_size_never_cuts_validation_or_predictions():
    dls = image_block().dataloaders(table(), dl_type=SafeDL, bs=4, epoch_size=8, drop_last=False, num_workers=0)
    assert (len(dls.train), len(dls.valid)) == (2, 6)
    assert len(Learner(dls, small_cnn()).get_preds(dl=dls.train)[0]) == 96


def test_an_order_of_your_own():
    assert ids_of(SafeDL(range(3), 2, num_workers=0, get_idxs=lambda: (i % 3 for i in range(7)))) == [0, 1, 2] * 2 + [0]
    with pytest.raises(ValueError, match="get_idxs and epoch_size"):
        SafeDL(range(9), 2, epoch_size=4, get_idxs=lambda: [0])


@pytest.mark.filterwarnings("ignore:Item")
def test_a_label_that_fails_during_set_up_is_named_or_skipped():
    def build(**kwargs):
        dblock = image_block(get_y=lambda row: row.word[99 * (row.name < 15)], splitter=fa.EndSplitter())
        return safe_dataloaders(dblock, table(), bs=8, num_workers=0, **kwargs)

    with pytest.raises(IndexError, match="at item 0: key_id"):
        build()
    assert list(build(on_bad_item="skip").vocab) == list("acem")


def drawn(dls):
    return sorted({int(score) for _ in range(3) for x, _ in dls.train for score in x})


def numbered_block(**kwargs):
    blocks, splitter = (RegressionBlock, CategoryBlock), fa.IndexSplitter([0, 3])
    return DataBlock(blocks, get_x=ColReader("number"), get_y=ColReader("word"), splitter=splitter, **kwargs)


def numbered_rows():
    return pd.DataFrame({"number": range(8), "word": ["cat", "map"] * 4, "weight": [1, 1, 0, 1, 0, 0, 0, 1]})


@pytest.mark.parametrize(
    "block, arguments",
    [
        ({}, {"weights": "weight"}),
        ({}, {"dl_type": fa.WeightedDL, "wgts": [1, 0, 0, 0, 0, 1]}),
        ({"dl_type": fa.WeightedDL}, {"dl_kwargs": [{"wgts": np.array([2, 0, 0, 0, 0, 2])}, {}]}),
        ({"dl_type": fa.WeightedDL}, {"weights": "weight"}),
    ],
)
def test_weights_count_the_sources_rows_and_fastais_wgts_the_training_rows(block, arguments):
    dls = safe_dataloaders(numbered_block(**block), numbered_rows(), bs=2, num_workers=0, seed=0, **arguments)
    assert drawn(dls) == [1, 7] and dls.valid.one_batch()[0].tolist() == [0, 3]


def test_wgts_that_do_not_fit_name_weights():
    for arguments in ({"wgts": np.ones(8)}, {"wgts": np.ones(6), "balance_by": "word"}):
        with pytest.raises(ValueError, match="weights="):
            safe_dataloaders(numbered_block(), numbered_rows(), bs=2, **arguments)


def test_balance_by_reaches_the_training_loader():
    rows = pd.DataFrame({"number": range(200), "word": ["cat"] * 190 + ["map"] * 10})
    dls = safe_dataloaders(numbered_block(), rows, bs=500, epoch_size=1000, balance_by="word", seed=0, num_workers=0)
    assert 0.4 < float(dls.one_batch()[1].float().mean()) < 0.6 and len(dls.valid) == 1


@pytest.mark.skipif(not hasattr(pa, "json_"), reason="datasets needs a newer pyarrow")
def test_a_hugging_face_dataset_of_images_gives_the_batches_of_its_bytes():
    datasets = pytest.importorskip("datasets")

    def png(row):
        fa.PILImageBW.create(draw(row)).save(file := io.BytesIO(), "png")
        return file.getvalue()

    df = table(20).assign(image=lambda df: df.apply(png, axis=1))[["image", "word", "is_valid"]]
    dataset = datasets.Dataset.from_dict(df.to_dict("list")).cast_column("image", datasets.Image())
    options = {"bs": 4, "shuffle": False, "num_workers": 0}
    blocks = [image_block(get_x=ColReader("image"), splitter=fa.ColSplitter()) for _ in range(2)]
    stock = blocks[0].dataloaders(df, **options)
    for source in (dataset, pa.Table.from_pandas(df)):
        ours = safe_dataloaders(blocks[1], source, **options)
        assert [epoch_of(dl) for dl in ours.loaders] == [epoch_of(dl) for dl in stock.loaders]
        assert epoch_of(ours.test_dl(source, with_labels=True)) == epoch_of(stock.test_dl(df, with_labels=True))
    with pytest.raises(TypeError, match=r"dataset\['train'\]"):
        safe_dataloaders(blocks[1], datasets.DatasetDict(train=dataset))


def test_fast_images_reaches_both_loaders():
    dls = safe_dataloaders(image_block(item_tfms=fa.Resize(6)), table(), bs=8, fast_images=True, num_workers=0)
    assert [(dl.fast_images, dl.one_batch()[0].shape) for dl in dls.loaders] == [(True, (8, 1, 6, 6))] * 2
