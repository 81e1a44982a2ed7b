"""`iter_preds`, and files of masks, embeddings, several heads and one logit, against `get_preds`."""

import json
import os
from functools import partial

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pytest
import torch
from doodles import describe, draw, small_cnn, table
from fastai.vision import all as fa
from predicting import learner, scores_in
from torch import nn

from fastai_memsafe import SafeDL, SafeInterpretation, iter_preds, safe_dataloaders, write_preds
from fastai_memsafe.applications.predictions import formats

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Outputs(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.layer, self.form = nn.Linear(1, 6), form

    def forward(self, x):
        return self.form(self.layer(x))


def giving(form, seed=0, bs=4):
    dl = SafeDL([(torch.tensor([x / 7]),) for x in range(10)], bs=bs, num_workers=0)
    torch.manual_seed(seed)
    return fa.Learner(fa.DataLoaders(dl, dl), Outputs(form), loss_func=nn.MSELoss())


def joined(batches):
    rows, preds = zip(*batches, strict=True)
    assert np.concatenate(rows).tolist() == list(range(sum(map(len, rows))))
    return fa.to_concat(preds)


def nested(y):
    return {"age": y[:, 0], "mask": y.reshape(-1, 2, 3), "box": (y[:, :2].double(), y[:, 2:3])}


FORMS = {
    "one number": (lambda y: y[:, 0], ["prediction"]),
    "a lone tuple": (lambda y: (y[:, :2],), ["prediction_0", "prediction_1"]),
    "two heads": (lambda y: (y[:, :2], y[:, 2]), ["prediction_0_0", "prediction_0_1", "prediction_1"]),
    "a mask": (lambda y: y.reshape(-1, 1, 2, 3), ["prediction"]),
    "a dict": (nested, ["age", "mask", "box_0_0", "box_0_1", "box_1"]),
    "large ids": (lambda y: (y[:, 0] * 99).long() + 2**40, ["prediction"]),
    "flags": (lambda y: y[:, :2] > 0, ["prediction_0", "prediction_1"]),
    "bfloat16": (lambda y: y[:, :1].bfloat16(), ["prediction"]),
}


@pytest.mark.parametrize(("form", "names"), FORMS.values(), ids=FORMS)
def test_whatever_get_preds_gives_is_yielded_and_written(form, names):
    learn, parts = giving(form), []
    expected = learn.get_preds(reorder=False)[0]  # It cannot reorder a dict.
    assert describe(joined(iter_preds(learn, learn.dls.valid))) == describe(expected)
    fa.apply(lambda part: parts.append(part.reshape(10, -1).double()), expected)
    for name, read, parse in (("a.csv", pd.read_csv, json.loads), ("a.parquet", pd.read_parquet, None)):
        written = read(write_preds(learn, learn.dls.valid, name, resume=parse is None))
        rows = pa.Table.from_pandas(written).to_pylist()
        cells = [[np.ravel(parse(cell) if isinstance(cell, str) else cell) for cell in row.values()] for row in rows]
        assert list(written) == names
        assert np.allclose(list(map(np.concatenate, cells)), torch.cat(parts, 1), rtol=0, atol=1e-6)


def test_any_form_is_averaged_whatever_the_batch_sizes():
    learners = [giving(nested, seed, bs) for seed, bs in enumerate((3, 1, 4))]
    mean = joined(iter_preds(learners, [learn.dls.valid for learn in learners]))
    own = [learn.get_preds(reorder=False)[0] for learn in learners]
    for part in (lambda p: p["age"], lambda p: p["mask"], lambda p: p["box"][0], lambda p: p["box"][1]):
        torch.testing.assert_close(part(mean), sum(map(part, own)) / 3)
    for other, message in ((lambda y: y, "have no mean"), (lambda y: y.long(), "int64 values")):
        with pytest.raises((TypeError, ValueError), match=message):
            list(iter_preds([learners[0], giving(other)], learners[0].dls.valid))


def test_outputs_whose_length_differs_from_batch_to_batch():
    learners = [giving(lambda y: y[:, : len(y)], seed) for seed in range(2)]
    dl = learners[0].dls.valid
    with pytest.raises(ValueError, match=r"4 columns .* another 2 .*decode=lambda"):
        write_preds(learners, dl, "out.parquet", resume=True)
    written = pd.read_parquet(write_preds(learners, dl, "lists.parquet", decode=lambda preds: {"scores": preds}))
    expected = [(a + b) / 2 for a, b in zip(*(learn.get_preds()[0] for learn in learners), strict=True)]
    assert list(map(len, written["scores"])) == [4] * 8 + [2] * 2
    assert np.allclose(np.concatenate(written["scores"]), torch.cat(expected))


@pytest.mark.slow
def test_the_learner_is_free_between_batches():
    events = []
    names = ("before_fit", "before_validate", "after_batch", "after_validate", "after_fit")
    learn = learner(cbs=fa.Callback(**{name: lambda cb, name=name: events.append(name) for name in names}))
    dl, cbs = learn.dls.test_dl(table(12), num_workers=1), set(learn.cbs)
    expected, stocks = learn.get_preds(dl=dl)[0], events.copy()
    events.clear()
    assert torch.equal(joined(iter_preds(learn, dl)), expected) and events == stocks
    events.clear()
    children = psutil.Process().children()
    for _ in iter_preds(learn, dl):
        assert torch.is_grad_enabled() and set(learn.cbs) == cbs
        break
    assert events == list(names) and psutil.Process().children() == children
    for tta in (0, 1):
        abandoned = iter_preds(learn, dl, tta=tta)
        next(abandoned)
        assert torch.equal(learn.get_preds(dl=dl)[0], expected)
        events.clear()
        with pytest.raises(RuntimeError, match="in the middle of this pass"):
            next(abandoned)
        assert not events


def test_a_callback_may_cancel_a_batch_or_the_pass():
    def cancel(cb):
        if cb.iter in (1, 3):
            raise fa.CancelBatchException if cb.iter == 1 else fa.CancelValidException

    learn = learner(cbs=fa.Callback(before_batch=cancel))
    assert [rows[0] for rows, _ in iter_preds(learn, learn.dls.test_dl(table(30)))] == [0, 8]


def run_lengths(mask):
    edges = np.flatnonzero(np.diff(mask.reshape(-1).astype(int), prepend=0, append=0))
    return " ".join(f"{start + 1} {stop - start}" for start, stop in edges.reshape(-1, 2))


def segmenter(**block):
    blocks = (fa.ImageBlock(fa.PILImageBW), fa.MaskBlock(["sea", "ship"]))
    dblock = fa.DataBlock(blocks, get_x=draw, get_y=lambda row: (draw(row) > 40).astype("uint8"), **block)
    model = nn.Conv2d(1, 2, 1)
    model.weight.data, model.bias.data = torch.tensor([0.0, 1]).reshape(2, 1, 1, 1), torch.tensor([0.3, 0])
    return fa.Learner(safe_dataloaders(dblock, table(20), bs=4, num_workers=0), model)


def test_decode_turns_masks_into_run_lengths():
    def decode(scores):
        masks = scores.argmax(1)
        return {"rle": [run_lengths(mask) or None for mask in masks.numpy()], "area": masks.sum((1, 2))}

    learn = segmenter(batch_tfms=fa.Brightness(p=1, draw=0.6))
    dl = learn.dls.test_dl(table(9))
    for tta, scores in ((0, learn.get_preds(dl=dl)[0]), (1, learn.tta(dl=dl, n=1)[0])):
        written = pd.read_csv(write_preds(learn, dl, "out.csv", id_col="key_id", decode=decode, tta=tta))
        expected = [run_lengths(mask) for mask in scores.argmax(1).numpy()]
        assert written["rle"].fillna("").tolist() == expected and "" in expected and any(expected)
        assert list(written) == ["key_id", "rle", "area"] and written["area"].sum() == scores.argmax(1).sum()
    with pytest.raises(ValueError, match="pass decode"):
        write_preds(learn, dl, "out.csv", top_k=1)
    for flipping in (segmenter(batch_tfms=fa.Flip()), segmenter(item_tfms=fa.FlipItem())):
        with pytest.raises(ValueError, match="would average different places"):
            iter_preds(flipping, flipping.dls.test_dl(table(9)), tta=2)


def test_an_export_is_refused_the_tta_that_moves_its_masks():
    def exported(learn):
        learn.dls = learn.dls.new_empty()
        return iter_preds(learn, learn.dls.test_dl(table(4)), tta=1)

    assert len(joined(exported(segmenter(batch_tfms=fa.Brightness(p=1))))) == 4
    assert len(joined(exported(learner(batch_tfms=fa.Flip())))) == 4
    for moving in ({"batch_tfms": fa.Flip()}, {"item_tfms": fa.FlipItem()}):
        with pytest.raises(ValueError, match="would average different places"):
            exported(segmenter(**moving))


def test_a_decoded_column_may_widen_until_parquet_has_settled_it(monkeypatch):
    learn = giving(lambda y: y)

    def written(name, *values):
        batches = iter(values)
        path = write_preds(learn, learn.dls.valid, name, decode=lambda preds: {"v": [next(batches)] * len(preds)})
        return (pd.read_csv if name == "a.csv" else pd.read_parquet)(path)["v"].fillna(-1)[::4].tolist()

    assert written("a.parquet", None, 1, 2.5) == [-1, 1, 2.5]
    monkeypatch.setattr(formats, "MB", 1)
    monkeypatch.setattr(formats.Parquet, "group_rows", lambda *_: 4)
    assert written("a.parquet", 2.5, None, 1) == [2.5, -1, 1] and written("a.csv", None, 1, 2.5) == [-1, 1, 2.5]
    for values in ((1, 2.5, 1), (1, "a", 1)):
        with pytest.raises(TypeError, match=r"(?i)have decode"):
            written("a.parquet", *values)


def test_what_cannot_be_written_is_named():
    for form, options, message in (
        (lambda y: (y, y.sum()), {}, "first dimension is the batch"),
        (lambda y: (y, None), {}, "holds a NoneType"),
        (lambda y: {"a": y, "a_0": y[:, 0]}, {}, "Two columns would be named 'a_0'"),
        (fa.noop, {"decode": "rle"}, "must be a function"),
        (fa.noop, {"decode": fa.noop}, "must return a dict"),
        (fa.noop, {"decode": lambda p: {"a": "four"}}, "one value for each"),
        (fa.noop, {"decode": lambda p: {"a": p[1:]}}, "one value for each"),
        (fa.noop, {"decode": lambda p: {"a": [object()] * len(p)}}, "fit no one column"),
        (fa.noop, {"decode": lambda p: {f"a{len(p)}": p}}, "Every batch needs the same"),
        (fa.noop, {"decode": lambda p: {"a": [b"\xff"] * len(p)}}, "Write a Parquet file"),
        (fa.noop, {"decode": dict, "thresh": 0.5}, "would do nothing"),
    ):
        learn = giving(form)
        with pytest.raises((TypeError, ValueError), match=message):
            write_preds(learn, learn.dls.valid, "out.csv", **options)
    assert os.listdir() == []


def test_torchs_losses_get_their_activation_but_embeddings_do_not():
    learn = learner()
    dl = learn.dls.test_dl(table(6))
    raw = learn.get_preds(dl=dl, act=fa.noop)[0]
    for loss, expected in (
        (nn.CrossEntropyLoss(label_smoothing=0.1), raw.softmax(1)),
        (partial(fa.F.binary_cross_entropy_with_logits, reduction="sum"), raw.sigmoid()),
        (nn.BCEWithLogitsLoss(), raw.sigmoid()),
        (fa.BaseLoss(nn.BCEWithLogitsLoss), raw.sigmoid()),
        (fa.BaseLoss(nn.CrossEntropyLoss), raw.softmax(1)),
        (nn.NLLLoss(), raw.exp()),
        (nn.BCELoss(), raw),
        (lambda outputs, targets: 0, raw),
    ):
        learn.loss_func = loss
        assert torch.equal(joined(iter_preds(learn, dl)), expected)
    learn.model, learn.loss_func = learn.model[0], nn.CrossEntropyLoss()
    assert np.array_equal(scores_in(write_preds(learn, dl, "out.parquet")), learn.get_preds(dl=dl)[0])
    assert list(pd.read_parquet("out.parquet"))[-1] == "prediction_143"
    with pytest.raises(ValueError, match="144 scores for 4 classes"):
        write_preds(learn, dl, "out.csv", top_k=1)


def test_a_bare_base_loss_lays_no_threshold_on_logits():
    learn = learner()
    dl = learn.dls.test_dl(table(6))
    logits = learn.get_preds(dl=dl, act=fa.noop)[0]
    thresh = logits.sigmoid().flatten().sort().values[11:13].mean().item()
    learn.loss_func = fa.BaseLoss(nn.BCEWithLogitsLoss)
    labels = pd.read_parquet(write_preds(learn, dl, "out.parquet", thresh=thresh)).iloc[:, -1]
    assert [len(cell.split()) for cell in labels] == (logits.sigmoid() > thresh).sum(1).tolist()
    learn.loss_func = fa.BaseLoss(nn.SoftMarginLoss)
    with pytest.raises(ValueError, match="no activation"):
        write_preds(learn, dl, "other.csv", thresh=0.5)
    learn.model = nn.Sequential(learn.model, nn.Unflatten(1, (1, 4)))  # Its classes come last, as its `axis` says.
    learn.loss_func = fa.BaseLoss(nn.CrossEntropyLoss)
    assert torch.allclose(joined(iter_preds(learn, dl))[:, 0], logits.softmax(1))


def test_one_logit_for_two_classes():
    learn = learner(rows=table().assign(word=["no", "yes"] * 60))
    learn.model, learn.loss_func = small_cnn(1), fa.BCEWithLogitsLossFlat()
    dl = learn.dls.test_dl(table(20))
    learn.model[1][1].bias.data -= learn.get_preds(dl=dl, act=fa.noop)[0].mean()
    scores = learn.get_preds(dl=dl)[0].numpy()
    assert np.array_equal(scores_in(write_preds(learn, dl, "out.csv")), scores)
    low = float(np.quantile(scores, 0.2))
    for options, cut in (({"top_k": 1}, 0.5), ({"thresh": low}, low)):
        labels = pd.read_csv(write_preds(learn, dl, "out.csv", **options))["word"]
        assert labels.tolist() == np.where(scores[:, 0] > cut, "yes", "no").tolist() and labels.nunique() == 2
    learn.loss_func = lambda outputs, targets: 0
    with pytest.raises(ValueError, match="no probability"):
        write_preds(learn, dl, "out.csv", top_k=1)


def test_booleans_and_dates_are_spelt_as_pandas_does():
    learn = learner(rows=table().assign(word=[False, True] * 60))
    learn.model, days = small_cnn(2), pd.date_range("2024-01-01", periods=6)
    for when in (days, days + pd.to_timedelta([0] * 5 + [90], "s"), days + pd.Timedelta("0.250001s")):
        dl = learn.dls.test_dl(table(6).assign(when=when))
        expected = pd.DataFrame({"when": when, "word": learn.get_preds(dl=dl)[0].argmax(1).bool()})
        expected.to_csv("pandas.csv", index=False)
        written = pd.read_csv(write_preds(learn, dl, "out.csv", top_k=1, id_col="when"), dtype=str)
        assert written.equals(pd.read_csv("pandas.csv", dtype=str))
        assert pd.read_parquet(write_preds(learn, dl, "out.parquet", id_col="when"))["when"].tolist() == list(when)
    with pytest.raises(TypeError, match="id_col takes one column"):
        write_preds(learn, dl, "out.csv", id_col=["when", "key_id"])


def test_the_logits_of_an_own_loss_are_not_taken_for_probabilities():
    known, own = learner(), learner()
    own.loss_func, dl = lambda outputs, targets: 0, own.dls.test_dl(table(8))
    own.model[1][1].bias.data[0] -= 9
    known.model = own.model
    with pytest.raises(ValueError, match="thresh would be laid on raw outputs"):
        write_preds(own, dl, "out.csv", thresh=0.3)
    with pytest.raises(ValueError, match="learner 1 has no activation"):
        iter_preds([known, own], dl)
    assert len(pd.read_csv(write_preds([own, own], dl, "out.csv", thresh=0))) == 8
    own.loss_func.activation = partial(torch.softmax, dim=1)
    expected = write_preds(known, dl, "known.csv", thresh=0.3).read_text()
    assert write_preds([known, own], dl, "out.csv", thresh=0.3).read_text() == expected


def test_one_probability_is_counted_and_an_undecoded_score_is_refused():
    learn = learner(rows=table().assign(word=["no", "yes"] * 60))
    learn.model, learn.loss_func = small_cnn(1), fa.BCEWithLogitsLossFlat()
    learn.model[1][1].bias.data -= learn.get_preds(act=fa.noop)[0].mean()
    expected = SafeInterpretation.from_learner(learn).confusion_matrix()
    learn.model, learn.loss_func = nn.Sequential(learn.model, nn.Sigmoid()), fa.BCELossFlat()
    assert expected.sum(0).all() and np.array_equal(SafeInterpretation.from_learner(learn).confusion_matrix(), expected)
    learn.loss_func = fa.MSELossFlat()
    learn.add_cb(fa.Callback(after_pred=lambda cb: cb.iter and cb.pred.round_()))  # Later batches look like classes.
    with pytest.raises(ValueError, match="no predicted classes"):
        SafeInterpretation.from_learner(learn).confusion_matrix()
