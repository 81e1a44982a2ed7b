"""What users do with a trained learner, against the same model on stock loaders."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from doodles import describe, draw, image_block, small_cnn, table
from fastai.vision import all as fa

from fastai_memsafe import SharedFrame, WorkerError, safe_dataloaders, write_preds


def build(make=safe_dataloaders, rows=None, block=None, **kwargs):
    dblock = image_block(**{"splitter": fa.RandomSplitter(seed=0), "batch_tfms": fa.Brightness(p=1), **(block or {})})
    dls = make(dblock, table() if rows is None else rows, bs=16, num_workers=0, **kwargs)
    torch.manual_seed(0)
    return fa.Learner(dls, small_cnn())


@pytest.fixture
def pair():
    return build(epoch_size=32), build(fa.DataBlock.dataloaders)


def test_predictions(pair):
    ours, stock = pair
    options = {"with_input": True, "with_decoded": True, "with_loss": True}
    assert describe(ours.get_preds(**options)) == describe(stock.get_preds(**options))
    assert describe(ours.get_preds(ds_idx=0)[1]) == describe(stock.get_preds(ds_idx=0)[1])
    shuffled = ours.dls.valid.new(shuffle=True)
    assert torch.equal(ours.get_preds(dl=shuffled)[1], stock.get_preds()[1])
    row = table().iloc[3]
    for item in (row, SharedFrame(table()).iloc[3], draw(row), fa.PILImageBW.create(draw(row))):
        assert describe(ours.predict(item)) == describe(stock.predict(row))


def test_test_dl_from_anything(pair):
    ours, stock = pair
    df = table(30).drop(columns="word")
    expected = stock.get_preds(dl=stock.dls.test_dl(df))[0]
    for items in (df, SharedFrame(df), [draw(row) for _, row in df.iterrows()]):
        assert torch.equal(ours.get_preds(dl=ours.dls.test_dl(items, num_workers=1))[0], expected)
    labelled = [learn.get_preds(dl=learn.dls.test_dl(table(30), with_labels=True)) for learn in pair]
    assert describe(labelled[0]) == describe(labelled[1])


def test_tta_draws_fresh_transforms(pair):
    ours, stock = pair
    (augmented, plain), targets = ours.tta(n=1, beta=None)
    assert describe((plain, targets)) == describe(stock.get_preds())
    assert not torch.equal(augmented, plain) and not torch.equal(augmented, ours.tta(n=1, beta=None)[0][0])
    assert len(ours.tta(ds_idx=0, n=1)[0]) == 96


def test_interpretation_and_showing(pair):
    ours, stock = (fa.ClassificationInterpretation.from_learner(learn) for learn in pair)
    (*losses, items), (*stock_losses, stock_items) = ours.top_losses(5, items=True), stock.top_losses(5, items=True)
    assert describe(losses) == describe(stock_losses)
    pd.testing.assert_frame_equal(items.to_pandas(), stock_items)
    assert describe(ours[[1, 2]]) == describe(stock[[1, 2]]) and ours.most_confused() == stock.most_confused()
    ours.plot_top_losses(2)
    pair[0].show_results(max_n=2)
    assert describe(pair[0].dls.valid.show_batch(show=False)[:2]) == describe(
        pair[1].dls.valid.show_batch(show=False)[:2]
    )


def test_summary(capsys):
    def last_part(source):
        image_block(splitter=fa.RandomSplitter(seed=0)).summary(source)
        return capsys.readouterr().out.split("Final sample")[1].split("Collecting items")[0]

    assert last_part(SharedFrame(table())) == last_part(table())


@pytest.mark.slow
def test_an_export_holds_no_rows_and_outlives_the_store():
    def export(n):
        SharedFrame(pd.DataFrame({"key_id": np.arange(n), "word": np.resize(list("abcd"), n)})).save("rows")
        block = {"get_x": lambda row: np.full((8, 8), row["key_id"] % 200, "uint8")}
        block["splitter"] = fa.RandomSplitter(0.02, seed=0)
        (learn := build(rows=SharedFrame.open("rows"), block=block, epoch_size=32)).fit(1)
        learn.export()
        os.remove("rows")
        return learn.predict(pd.Series({"key_id": 7}))[2].tolist(), os.path.getsize("export.pkl")

    (_, small), (expected, large) = export(100), export(100_000)
    assert abs(large - small) < 500 and b"FMEMSAFE" not in Path("export.pkl").read_bytes()
    code = "import pandas as pd; from fastai.vision.all import load_learner\n"
    code += "print(); print(load_learner('export.pkl').predict(pd.Series({'key_id': 7}))[2].tolist())"
    code += "; import os, sys; sys.stdout.flush(); os._exit(0)"  # Unloading torch takes a second.
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert output.rstrip().endswith(str(expected))


@pytest.mark.slow
def test_written_scores_equal_get_preds(pair):
    df = table(9000).assign(name=lambda df: [f'a,"b"\n {i} ' for i in range(len(df))])
    for learn, rows in zip(pair, (df, df.head(50)), strict=True):
        dl = learn.dls.test_dl(rows, bs=512)
        expected = learn.get_preds(dl=dl)[0].numpy()
        for name, read in (("out.csv", pd.read_csv), ("out.parquet", pd.read_parquet)):
            written = read(write_preds(learn, dl, name, id_col="name"))
            assert list(written) == ["name", *learn.dls.vocab] and written["name"].tolist() == rows["name"].tolist()
            assert np.array_equal(written.iloc[:, 1:].to_numpy(np.float32), expected)


def test_top_k_has_kaggles_shape(pair):
    learn, df = pair[0], table(20)
    best = learn.get_preds(dl=(dl := learn.dls.test_dl(df)))[0].topk(3).indices.tolist()
    one, three = (pd.read_csv(write_preds(learn, dl, "out.csv", top_k=k, id_col="key_id")) for k in (1, 3))
    assert list(three) == ["key_id", "word"] and three["key_id"].tolist() == df["key_id"].tolist()
    assert one["word"].tolist() == [learn.dls.vocab[row[0]] for row in best]
    assert [cell.split(" ") for cell in three["word"]] == [
        [learn.dls.vocab[i].replace(" ", "_") for i in row] for row in best
    ]


def fussy(row):
    if row.name == 119:
        raise fa.SkipItemException
    return draw(row) if row.name not in (3, 40) else 1 / 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Item")
def test_ids_stay_aligned_when_items_are_skipped(pair):
    expected = pair[1].get_preds(dl=pair[1].dls.test_dl(table()))[0].numpy()
    learn, kept = build(block={"get_x": fussy}, on_bad_item="skip"), np.delete(np.arange(120), [3, 40, 119])
    dl = learn.dls.test_dl(table(), num_workers=1)
    with pytest.warns(UserWarning, match="3 of 120 items were skipped"):
        with_ids = pd.read_csv(write_preds(learn, dl, "ids.csv", id_col="key_id"))
        without = pd.read_csv(write_preds(learn, dl, "plain.csv"))
    assert with_ids["key_id"].tolist() == table()["key_id"][kept].tolist() and dl.skipped == [3, 40]
    assert len(without) == 120 and without.dropna().index.tolist() == kept.tolist()
    for scores in (with_ids.iloc[:, 1:], without.dropna(), learn.get_preds(dl=dl)[0]):
        assert np.allclose(
            np.asarray(scores.tolist() if isinstance(scores, torch.Tensor) else scores), expected[kept], atol=1e-6
        )


def test_a_failure_leaves_the_old_file():
    learn = build(block={"get_x": fussy})
    Path("out.csv").write_text("old")
    with pytest.raises(WorkerError):
        write_preds(learn, learn.dls.test_dl(table().iloc[4:]), "out.csv")
    for options, message in (({"id_col": "nope"}, "id_col"), ({"top_k": 9}, "top_k"), ({"path": "a.txt"}, "parquet")):
        with pytest.raises((KeyError, ValueError), match=message):
            write_preds(learn, learn.dls.test_dl(table(2)), **{"path": "out.csv", **options})
    assert os.listdir() == ["out.csv"] and Path("out.csv").read_text() == "old"


@pytest.mark.filterwarnings("ignore")
def test_skipped_items_shift_neither_top_losses_nor_a_lone_column(pair):
    learn = build(block={"get_x": fussy}, on_bad_item="skip")
    rows = table().drop(index=[3, 40, 119])
    found = [
        fa.Interpretation.from_learner(each, dl=each.dls.test_dl(df, with_labels=True)).top_losses(9, items=True)[2]
        for each, df in ((learn, table()), (pair[1], rows))
    ]
    assert list(found[0].index) == list(found[1].index)
    written = pd.read_csv(write_preds(learn, learn.dls.test_dl(table()), "best.csv", top_k=1))
    assert written.dropna().index.tolist() == rows.index.tolist() and len(written) == 120
    with pytest.raises(WorkerError, match="ZeroDivisionError"):
        learn.predict(table().iloc[3])
