"""`write_preds` with thresholds, augmentation and several learners, against `get_preds` and `tta`."""

import gzip
import json
import os
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from doodles import draw, small_cnn, table
from fastai.vision import all as fa
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from predicting import learner, scores_in

from fastai_memsafe import SafeImageDataLoaders, SafeInterpretation, safe_dataloaders, write_preds
from fastai_memsafe.applications.predictions import files as prediction_files
from fastai_memsafe.applications.predictions import formats
from fastai_memsafe.applications.predictions.columns import Columns
from fastai_memsafe.applications.predictions.ids import ids_of
from fastai_memsafe.applications.predictions.targets import Target

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Darken(fa.Transform):
    """In training only, and not at random, so that stock's `tta` has one answer."""

    split_idx, order = 0, 20

    def encodes(self, x: fa.TensorImage):
        return x / 3


def test_tta_is_stocks_mix():
    learn = learner(batch_tfms=Darken())
    dl = learn.dls.test_dl(table(70))
    written = scores_in(write_preds(learn, dl, "out.csv", tta=2))
    assert np.allclose(written, learn.tta(dl=dl, n=1)[0], atol=1e-6)
    assert not np.allclose(written, learn.get_preds(dl=dl)[0], atol=1e-3)
    assert dl.dataset.split_idx == 1 and learn.progress in learn.cbs


def test_each_round_of_tta_draws_its_own_transforms():
    seen = []
    note = fa.Callback(before_batch=lambda cb: seen.append(cb.x.sum().item()))
    learn = learner(batch_tfms=fa.Brightness(p=1), cbs=note)
    write_preds(learn, learn.dls.test_dl(table(4)), "out.csv", tta=3)
    assert len(seen) == len(set(seen)) == 4


@pytest.mark.slow
def test_learners_are_averaged_each_through_its_own_transforms():
    learners = [learner(fold, batch_tfms=fa.Normalize.from_stats([fold / 4], [0.3], cuda=False)) for fold in range(3)]
    test = table(70).drop(columns="word")
    own = [learn.dls.test_dl(test) for learn in learners]
    expected = sum(learn.get_preds(dl=dl)[0] for learn, dl in zip(learners, own, strict=True)) / 3
    for dl in (own[1], [own[0], own[1].new(bs=7), own[2]]):
        assert np.allclose(scores_in(write_preds(learners, dl, "out.parquet", id_col="key_id")), expected, atol=1e-6)
    unlike_any = learners[0].dls.test_dl(test, after_batch=fa.IntToFloatTensor(div=2))
    with pytest.raises(ValueError, match="a loader for each"):
        write_preds(learners, unlike_any, "out.csv")
    for id_col in ("key_id", lambda row: row["key_id"]):
        with pytest.raises(ValueError, match=r"differ in '.*id'"):
            write_preds(learners[:2], [own[0], learners[1].dls.test_dl(test[::-1])], "out.csv", id_col=id_col)
    other_classes = learner(rows=table().assign(word=list("wxyz") * 30))
    with pytest.raises(ValueError, match="Learner 1 has other classes"):
        write_preds([learners[0], other_classes], own[0], "out.csv")


def test_the_validation_rows_of_folds_are_not_averaged():
    first, again, second = (learner(splitter=fa.IndexSplitter([fold, 9])) for fold in (0, 0, 1))
    assert len(scores_in(write_preds([first, again], [first.dls.valid, again.dls.valid], "out.csv"))) == 2
    with pytest.raises(ValueError, match="different splits"):
        write_preds([first, second], [first.dls.valid, second.dls.valid], "out.csv")


@pytest.mark.slow
def test_a_loaders_own_transforms_serve_learners_that_agree():
    learners = [learner(0), learner(1)]
    dl = learners[0].dls.test_dl(table(6), after_batch=fa.IntToFloatTensor(div=20))
    expected = sum(learn.get_preds(dl=dl)[0] for learn in learners) / 2
    assert np.allclose(scores_in(write_preds(learners, dl, "out.csv")), expected, atol=1e-6)
    augmenting = learners[0].dls.test_dl(table(6), after_batch=[fa.IntToFloatTensor(), Darken()])
    expected = sum(learn.tta(dl=augmenting, n=1)[0] for learn in learners) / 2
    assert np.allclose(scores_in(write_preds(learners, augmenting, "out.csv", tta=1)), expected, atol=1e-6)


def test_a_row_that_one_round_skips_has_no_score():
    class SkipInTraining(fa.ItemTransform):
        split_idx = 0

        def encodes(self, sample):
            if np.array_equal(sample[0], draw(table().iloc[6])):
                raise fa.SkipItemException
            return sample

    learn = learner(item_tfms=SkipInTraining())
    dl = learn.dls.test_dl(table(10))
    with pytest.warns(UserWarning, match="1 of 10 items were skipped"):
        written = scores_in(write_preds(learn, dl, "out.csv", tta=1))
    expected = learn.get_preds(dl=dl)[0].numpy()
    expected[6] = np.nan
    assert np.allclose(written, expected, atol=1e-6, equal_nan=True)


def test_thresholds():
    rows = table().assign(tags=lambda df: df["tags"].str.replace(" ", ";").str.replace("a", "a 1"))
    blocks = (fa.ImageBlock(fa.PILImageBW), fa.MultiCategoryBlock)
    dblock = fa.DataBlock(blocks, get_x=draw, get_y=fa.ColReader("tags", label_delim=";"))
    torch.manual_seed(0)
    learn = fa.Learner(safe_dataloaders(dblock, rows, bs=64, num_workers=0), small_cnn(5))
    dl, names = learn.dls.test_dl(rows), np.array(["a_1", *"bcde"])
    scores = learn.get_preds(dl=dl)[0].numpy()

    def written(**options):
        return pd.read_csv(write_preds(learn, dl, "out.csv", **options), keep_default_na=False)["tags"].tolist()

    for thresh in (0.5, 1, np.median(scores, axis=0)):
        assert written(thresh=thresh) == [" ".join(names[row > thresh]) for row in scores]
    middle = np.median(scores, axis=0)
    best = [[i for i in np.argsort(-row) if row[i] > middle[i]][:2] for row in scores]
    assert written(thresh=middle, top_k=2) == [" ".join(names[row]) for row in best]
    assert {len(row) for row in best} == {0, 1, 2}
    by_class = pd.Series(middle, index=list(learn.dls.vocab))
    assert written(thresh=by_class[::-1]) == written(thresh=pd.Series(middle)) == written(thresh=middle)
    for bad in ("0.5", float("nan"), [0.5, 0.5], True, by_class.rename({"b": "B"})):
        with pytest.raises(ValueError, match="thresh must be a number"):
            written(thresh=bad)


def test_gzip_and_ids_of_files():
    for number in range(12):
        Path("photos", "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), number * 20).save(f"photos/{'ab'[number % 2]}/{number:03}.png")
    dls = SafeImageDataLoaders.from_folder("photos", valid_pct=0.2, bs=4, img_cls=fa.PILImageBW, num_workers=0)
    learn, files = fa.Learner(dls, small_cnn(2)), fa.get_image_files("photos")
    dl = dls.test_dl(files)
    plain, packed = (write_preds(learn, dl, name, id_col=lambda path: path.stem) for name in ("a.csv", "a.csv.gz"))
    assert gzip.decompress(packed.read_bytes()) == plain.read_bytes()
    assert pd.read_csv(packed, dtype={"id": str})["id"].tolist() == [path.stem for path in files]
    numbered = pd.read_parquet(write_preds(learn, dls.valid, "a.parquet", id_col=lambda path: int(path.stem)))
    assert numbered["id"].tolist() == [int(path.stem) for path in dls.valid.items]
    with pytest.raises(KeyError, match="pass a function"):
        write_preds(learn, dl, "a.csv", id_col="name")
    with pytest.raises(ValueError, match="id_col gave None for item 0"):
        write_preds(learn, dl, "a.csv", id_col=lambda path: None)


def test_formulas_are_written_as_text_unless_verbatim():
    formulas = ["=1+1", " =A1", "\t=A1", "-2+3", "+cmd|' /C calc'!A0", "@SUM(A1)", "-a\n=A1", '=HYPERLINK("x")']
    ordinary = ["-0DLPzsiXXE", "--a_b-c", "-", "+", "=", "@ann", "-1", "+2.5e+3", "-1 0.5 -2", "a=b", "-é.jpg"]
    ids, learn = formulas + ordinary, learner(rows=table().assign(word=["=A", "b", "c", "d"] * 30))
    dl = learn.dls.test_dl(table(len(ids)).assign(id=ids), bs=8)

    def written(name, **options):
        path = write_preds(learn, dl, name, id_col="id", **options)
        return pd.read_parquet(path) if name.endswith("parquet") else pd.read_csv(path, dtype=str)

    with pytest.warns(UserWarning, match="verbatim=True") as caught:
        safe = written("out.csv.gz")
    assert [each.filename for each in caught] == [__file__]
    assert safe["id"].tolist() == [f"'{text}" for text in formulas] + ordinary and list(safe)[1] == "'=A"
    with pytest.warns(UserWarning, match="verbatim=True"):
        decoded = written("out.csv", decode=lambda p: {"n": [-1] * len(p), "m": p[:, 0], "note": [b"=A1"] * len(p)})
    assert set(decoded["note"]) == {"'=A1"} and set(decoded["n"]) == {"-1"}
    for exact in (written("out.csv", verbatim=True), written("out.parquet")):
        assert exact["id"].tolist() == ids and list(exact)[1] == "=A"


class Scaling(fa.TfmdDL):
    def __init__(self, dataset, seed=3, **kwargs):
        self.seed = seed  # A SafeDL has one too.
        super().__init__(dataset, **kwargs)

    def create_item(self, index):
        x, y = super().create_item(index)
        return self.seed * x, y

    def before_iter(self):
        self.shift = 100

    def create_batch(self, samples):
        x, y = super().create_batch(samples)
        return x + getattr(self, "shift", 0), y


class Logging(fa.TfmdDL):
    def __iter__(self):
        print("A pass begins")
        return super().__iter__()


def test_a_stock_loaders_subclass_makes_its_own_batches():
    pairs = [(torch.tensor([float(x)]), torch.zeros(1)) for x in range(5)]
    learn = fa.Learner(fa.DataLoaders.from_dsets(pairs, pairs, bs=2), torch.nn.PReLU(), loss_func=fa.L1LossFlat())
    expected = [100, 103, 106, 109, 112]
    for workers in (0, 1):
        dl = Scaling(pairs, bs=2, num_workers=workers, shuffle=True)
        assert scores_in(write_preds(learn, dl, "out.csv", resume=True)).ravel().tolist() == expected
    interp = SafeInterpretation.from_learner(learn, dl=dl)
    assert interp.losses.tolist() == expected and interp[3][1].tolist() == [[109]]
    with pytest.raises(TypeError, match="Logging has its own __iter__"):
        write_preds(learn, Logging(pairs, num_workers=0), "out.csv")
    with pytest.raises(TypeError, match="Logging has its own __iter__"):
        SafeInterpretation.from_learner(learn, dl=Logging(pairs, num_workers=0))
    with pytest.raises(TypeError, match="3 items of this Scaling are not the 5 rows"):
        write_preds(learn, Scaling(pairs, n=3), "out.csv")


def test_targets_in_another_order_are_not_averaged():
    rows = pd.DataFrame({"x": np.arange(8.0), "width": 1.0, "height": 2.0})
    learners = []
    for targets in (["width", "height"], ["height", "width"]):
        dblock = fa.DataBlock([fa.RegressionBlock] * 2, get_x=lambda row: [row.x], get_y=fa.ColReader(targets))
        learners.append(fa.Learner(safe_dataloaders(dblock, rows, bs=4, num_workers=0), torch.nn.Linear(1, 2)))
    with pytest.raises(ValueError, match="targets in one order"):
        write_preds(learners, learners[0].dls.test_dl(rows), "out.csv")


def test_arguments_that_cannot_be_honoured():
    learn, pairs = learner(), [(torch.ones(1), torch.ones(1))] * 4
    plain = fa.Learner(fa.DataLoaders.from_dsets(pairs, pairs, bs=2), torch.nn.Linear(1, 1), loss_func=fa.MSELossFlat())
    for each, dl, options, message in (
        (plain, plain.dls.valid, {"tta": 2}, "only the loaders of a DataBlock"),
        (plain, plain.dls.valid, {"thresh": 0.5}, "target has none"),
        (learn, learn.dls.valid, {"tta": True}, "tta must be a whole number"),
        ([], learn.dls.valid, {}, "Pass a Learner first"),
        ([learn] * 3, [learn.dls.valid] * 2, {}, "3 learners and 2 loaders"),
        (learn, learn.dls.valid, {"id_col": "word", "top_k": 1}, "also the name of a prediction"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            write_preds(each, dl, "out.csv", **options)
    assert os.listdir() == []


def test_metrics_collect_nothing():
    learn = learner()
    learn.metrics = [fa.F1Score(average="macro")]
    write_preds(learn, learn.dls.valid, "out.csv")
    assert learn.metrics[0].preds == [] and learn.validate()[1] > 0


@pytest.mark.slow
@settings(max_examples=60)
@given(st.lists(st.booleans(), min_size=1, max_size=60).filter(any), st.integers(1, 9), *[st.booleans()] * 3)
def test_groups_and_spills_keep_every_row_in_place(is_kept, bs, has_ids, is_parquet, has_lists):
    n, rows = len(is_kept), np.flatnonzero(is_kept)
    scores = np.arange(n * 3, dtype=np.float32).reshape(n, 3)
    path = Path("out.parquet" if is_parquet else "out.csv")
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*were skipped")
        patch.setattr(formats, "MB", 256)
        patch.setattr(formats, "_PARQUET_NOTES", 8)
        patch.setattr(prediction_files, "_BUFFER_BYTES", 60)
        ids, columns = ids_of(range(n), int) if has_ids else None, Columns(Target(None, []))
        with prediction_files.writing(path, columns, ids, n) as writer:
            for start in range(0, len(rows), bs):
                batch = torch.from_numpy(scores[rows[start : start + bs]])
                preds = {"scores": batch[:, :3], "lists": batch[:, None, :]} if has_lists else batch
                writer.add(rows[start : start + bs], columns.cells(preds, len(batch)))
    written = pd.read_parquet(path) if is_parquet else pd.read_csv(path)
    if has_lists:
        lists = written.pop("lists").dropna()
        assert [list((cell if is_parquet else json.loads(cell))[0]) for cell in lists] == scores[rows].tolist()
    expected = np.column_stack([rows, scores[rows]]) if has_ids else np.where(np.c_[is_kept], scores, np.nan)
    assert np.array_equal(written.to_numpy(np.float32), expected, equal_nan=True)
    assert has_lists or not is_parquet or pq.read_metadata(path).num_row_groups <= 2
