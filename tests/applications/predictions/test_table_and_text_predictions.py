"""Submissions and interpretation for tables, ratings and text, and on two ranks."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from doodles import image_block, small_cnn, table
from fastai.collab import collab_learner
from fastai.tabular import all as tab
from fastai.text import all as text
from fastai.vision import all as fa
from ranks import on_two_ranks, results, together
from tabular_data import adult_loaders, adults, quietly, ratings, settings
from texts import SPACES, classifier, language_learner, queries

from fastai_memsafe import (
    SafeCollabDataLoaders,
    SafeInterpretation,
    SafeTextDataLoaders,
    iter_preds,
    safe_dataloaders,
    write_preds,
)


def table_learner(dls, seed=0):
    torch.manual_seed(seed)
    return tab.tabular_learner(dls, layers=[8])


def test_each_fold_of_a_table_encodes_the_test_rows_itself():
    learners = [table_learner(adult_loaders(valid_idx=list(range(fold, 200, 3))), fold) for fold in range(3)]
    test = adults(60).drop(columns="salary")
    expected = sum(learn.get_preds(dl=learn.dls.test_dl(test))[0] for learn in learners) / 3
    dl = learners[0].dls.test_dl(test)
    assert not torch.allclose(expected, sum(learn.get_preds(dl=dl)[0] for learn in learners) / 3, atol=1e-4)
    written = pd.read_csv(write_preds(learners, dl, "out.csv", id_col="id", resume=True))
    assert list(written) == ["id", "<50k", ">=50k"] and written["id"].tolist() == test["id"].tolist()
    assert np.allclose(written.iloc[:, 1:], expected, atol=1e-6)
    assert list(pd.read_csv(write_preds(learners[0], dl, "out.csv", top_k=1))) == ["salary"]
    with pytest.raises(ValueError, match="tta switches on"):
        write_preds(learners[0], dl, "out.csv", tta=2)


def test_regressions_are_named_for_their_targets():
    several = table_learner(adult_loaders(cont_names=["education-num"], y_names=["age", "fnlwgt"]))
    collab = collab_learner(SafeCollabDataLoaders.from_df(ratings(), bs=32), n_factors=3, y_range=(0, 5.5))
    for learn, rows, names in ((several, adults(20), ["age", "fnlwgt"]), (collab, ratings(20), ["rating"])):
        dl = learn.dls.test_dl(rows.drop(columns=names))
        written = pd.read_parquet(write_preds(learn, dl, "out.parquet"))
        assert list(written) == names and np.array_equal(written, learn.get_preds(dl=dl)[0].reshape(20, -1))
        losses = learn.get_preds(with_loss=True)[2]
        assert SafeInterpretation.from_learner(learn).top_losses(3)[0].tolist() == losses.topk(3).values.tolist()


def test_a_tables_interpretation_is_stocks(monkeypatch):
    split = {"valid_idx": list(range(0, 200, 2))}
    with quietly():
        stock_learner = table_learner(tab.TabularDataLoaders.from_df(adults(), **settings(**split)))
        stock = tab.ClassificationInterpretation.from_learner(stock_learner)
        ours = SafeInterpretation.from_learner(table_learner(adult_loaders(**split)))
        assert np.array_equal(ours.confusion_matrix(), stock.confusion_matrix())
        (_, indices, rows), (_, stock_indices, stock_rows) = (each.top_losses(4, items=True) for each in (ours, stock))
    assert indices.tolist() == stock_indices.tolist() and list(rows.index) == list(stock_rows.index)
    shown = []
    monkeypatch.setattr("IPython.display.display", shown.append)
    ours.plot_top_losses(2)
    assert "salary_pred" in shown[0].data and shown[0].data.count("<tr>") == 2


def test_texts_sorted_by_length_keep_their_rows(monkeypatch):
    words = ["card", "top", "up", "failed", "again"]
    texts = [" ".join(words[(row + i) % 5] for i in range(1 + row * 7 % 6)) for row in range(40)]
    df = pd.DataFrame({"query": texts, "topic": list("abcd") * 10, "held": np.arange(40) % 3 == 0})
    options = {"text_col": "query", "label_col": "topic", "valid_col": "held", "bs": 4, "num_workers": 0}
    dls = SafeTextDataLoaders.from_df(df, tok_tfm=text.BaseTokenizer(), **options)
    config = {**text.awd_lstm_clas_config, "emb_sz": 4, "n_hid": 4, "n_layers": 1}
    torch.manual_seed(0)
    learn = text.text_classifier_learner(dls, text.AWD_LSTM, pretrained=False, config=config)
    ours, stock = SafeInterpretation.from_learner(learn), text.ClassificationInterpretation.from_learner(learn)
    assert ours.losses.tolist() == stock.losses.tolist() and ours.most_confused() == stock.most_confused()
    rows = list(range(14))
    assert ours[rows][2].tolist() == learn.get_preds()[1].tolist()
    shown = []
    monkeypatch.setattr("fastai.text.learner.display_df", shown.append)
    ours.plot_top_losses(3)
    assert shown[0]["target"].tolist() == ours.top_losses(3, items=True)[2]["topic"].tolist()
    written = pd.read_csv(write_preds([learn, learn], dls.test_dl(df["query"].tolist()), "out.csv", id_col=len))
    assert written["id"].tolist() == list(map(len, texts))
    dl, stops = dls.test_dl(texts), [KeyboardInterrupt]

    def stop_once(callback):
        if callback.iter == 2 and stops:
            raise stops.pop()

    with learn.added_cbs([fa.Callback(before_batch=stop_once)]), pytest.raises(KeyboardInterrupt):
        write_preds(learn, dl, "resumed.csv", resume=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)  # The LSTM's state has moved, and that is no difference.
        resumed = write_preds(learn, dl, "resumed.csv", resume=True)
    assert resumed.read_text() == write_preds(learn, dl, "out.csv").read_text()


def test_texts_of_several_chunks_get_what_predict_gives_in_any_order():
    df, options = queries(24), {"tok_tfm": SPACES, "seed": 0, "seq_len": 6, "bs": 8, "num_workers": 0}
    dls = SafeTextDataLoaders.from_df(df, label_col="category", valid_pct=0.5, **options)
    torch.manual_seed(0)
    learn = classifier(dls, seq_len=6, max_len=18)
    learn.model[1].layers[0][0].running_var.fill_(1e-4)  # So that the scores differ much
    alone = learn.get_preds(dl=dls.valid.new(bs=1))[0]
    streamed = torch.cat([scores for _, scores in iter_preds(learn, dls.valid)])
    shown = SafeInterpretation.from_learner(learn)[list(range(12))][1]
    assert np.allclose(streamed, alone, atol=1e-5) and np.allclose(shown.tolist(), alone, atol=1e-5)
    assert alone.std(0).min() > 1e-3 and not learn.model[0]._forward_pre_hooks


def test_a_language_model_is_refused():
    options = {"is_lm": True, "bs": 2, "seq_len": 5, "tok_tfm": text.BaseTokenizer(), "num_workers": 0}
    learn = language_learner(SafeTextDataLoaders.from_df(pd.DataFrame({"text": ["a b c d e f"] * 40}), **options))
    with pytest.raises(ValueError, match=r"^This loader's batches are not rows"):
        SafeInterpretation.from_learner(learn)
    with pytest.raises(ValueError, match=r"^This loader's batches are not rows"):
        write_preds(learn, learn.dls.valid, "out.csv", resume=True)
    assert not list(Path().iterdir())


@pytest.mark.slow
def test_two_ranks_resume_an_augmented_submission_and_interpret():
    def script(rank, _):
        def stop_once(callback):
            batches.append(callback.iter)
            if len(batches) == 20:
                raise KeyboardInterrupt

        dls = safe_dataloaders(image_block(batch_tfms=fa.Brightness(p=1)), table(), bs=2, num_workers=0, seed=0)
        torch.manual_seed(0)
        batches, learn, dl = [], fa.Learner(dls, small_cnn()), dls.test_dl(table(81))
        with together(learn):
            write_preds(learn, dl, "unbroken.csv", id_col="key_id", tta=1)
            matrix = SafeInterpretation.from_learner(learn).confusion_matrix()
            with learn.added_cbs([fa.Callback(before_batch=stop_once)]):
                with pytest.raises(KeyboardInterrupt):
                    write_preds(learn, dl, "out.csv", id_col="key_id", tta=1, resume=True)
                write_preds(learn, dl, "out.csv", id_col="key_id", tta=1, resume=True)
        assert np.array_equal(matrix, SafeInterpretation.from_learner(learn).confusion_matrix())
        return len(batches)

    assert results(on_two_ranks(script)) == [20 + 1 + 2 * (21 - 3)] * 2  # One batch is the check.
    assert Path("run/out.csv").read_text() == Path("run/unbroken.csv").read_text()
    assert pd.read_csv("run/out.csv")["key_id"].tolist() == table(81)["key_id"].tolist()
