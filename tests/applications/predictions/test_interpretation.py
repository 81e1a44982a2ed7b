"""`SafeInterpretation` against fastai's own, on the same weights."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from doodles import describe, draw, image_block, small_cnn, table
from fastai.vision import all as fa
from sklearn.metrics import classification_report

from fastai_memsafe import SafeDL, SafeInterpretation, safe_dataloaders

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.UndefinedMetricWarning")


def learner(make=safe_dataloaders, dblock=None, n_out=4, dl_options=None, **kwargs):
    dblock = dblock or image_block(splitter=fa.RandomSplitter(0.5, seed=0))
    dls = make(dblock, table(), bs=16, num_workers=0, **dl_options or {})
    torch.manual_seed(1)
    model = small_cnn(n_out)
    with torch.no_grad():
        model[1][1].weight *= 40  # So that it predicts several classes
    return fa.Learner(dls, model, **kwargs)


def both(**kwargs):
    stock = fa.ClassificationInterpretation.from_learner(learner(fa.DataBlock.dataloaders, **kwargs))
    return SafeInterpretation.from_learner(learner(**kwargs)), stock


def drawn(plot):
    plt.close("all")
    plot()
    axes = plt.gcf().axes
    return [
        (ax.get_title(), [text.get_text() for text in ax.texts], [i.get_array().tolist() for i in ax.images])
        for ax in axes
    ]


def test_every_answer_is_stocks(capsys):
    ours, stock = both()
    assert describe(ours.losses) == describe(stock.losses) and list(ours.vocab) == list(stock.vocab)
    assert describe(ours.confusion_matrix()) == describe(stock.confusion_matrix())
    assert (ours.confusion_matrix().sum(0) > 0).sum() > 1
    assert ours.most_confused(2) == stock.most_confused(2) != []
    for options in ({}, {"k": 5}, {"k": 3, "largest": False}):
        assert [found.tolist() for found in ours.top_losses(**options)] == [
            found.tolist() for found in stock.top_losses(**options)
        ]
    pd.testing.assert_frame_equal(ours.top_losses(4, items=True)[2].to_pandas(), stock.top_losses(4, items=True)[2])
    for rows in (3, [7, -1, 0], torch.tensor([2, 1]), stock.losses > stock.losses.median()):
        assert describe(ours[rows]) == describe(stock[rows])
    assert describe(ours[2:5]) == describe(stock[[2, 3, 4]])
    reports = []
    for interp in (ours, stock):
        with interp.learn.no_bar():
            capsys.readouterr()
            interp.print_classification_report()
            reports.append(capsys.readouterr().out)
    assert reports[0] == reports[1]


def test_the_plots_are_stocks():
    ours, stock = both()
    for plot in (
        lambda interp: interp.plot_top_losses(2),
        lambda interp: interp.plot_top_losses(range(3, 5), largest=False),
        lambda interp: interp.show_results([4]),
        lambda interp: interp.plot_confusion_matrix(normalize=True),
    ):
        assert drawn(lambda: plot(ours)) == drawn(lambda: plot(stock)) != []  # noqa: B023


def test_one_pass_that_keeps_no_predictions():
    batches = []
    learn = learner(dl_options={"epoch_size": 16}, metrics=fa.F1Score(average="macro"))
    learn.add_cb(fa.Callback(after_pred=lambda cb: batches.append(cb.iter)))
    interp = SafeInterpretation.from_learner(learn, ds_idx=0)
    assert interp.confusion_matrix().sum() == len(interp.top_losses()[0]) == 60 and interp.most_confused()
    assert batches == [0, 1, 2, 3] and learn.metrics[0].preds == [] and learn.loss_func.reduction == "mean"


def test_multi_label_and_regression(capsys):
    def block(target, reader):
        blocks = (fa.ImageBlock(fa.PILImageBW), target)
        return fa.DataBlock(blocks, get_x=draw, get_y=reader, splitter=fa.RandomSplitter(seed=0))

    ours, stock = both(dblock=block(fa.MultiCategoryBlock, fa.ColReader("tags", label_delim=" ")), n_out=5)
    assert describe(ours.losses) == describe(stock.losses)
    assert np.array_equal(ours.confusion_matrix(), stock.confusion_matrix())
    _, actual, predicted = stock.learn.get_preds(with_decoded=True)
    report = classification_report(actual.numpy(), predicted.numpy(), target_names=list(ours.vocab))
    capsys.readouterr()
    ours.print_classification_report()
    assert capsys.readouterr().out == report + "\n" and 0 < predicted.float().mean() < 1
    for names_classes in (ours.most_confused, ours.plot_confusion_matrix):
        with pytest.raises(ValueError, match="print_classification_report"):
            names_classes()
    learn = learner(dblock=block(fa.RegressionBlock, fa.ColReader("score")), n_out=1)
    ours = SafeInterpretation.from_learner(learn)
    assert ours.top_losses(5)[1].tolist() == fa.Interpretation.from_learner(learn).top_losses(5)[1].tolist()
    with pytest.raises(ValueError, match="no predicted classes"):
        ours.most_confused()
    with pytest.raises(ValueError, match="with_labels=True"):
        SafeInterpretation.from_learner(learn, dl=learn.dls.test_dl(table(3)))


def test_a_torch_loss_gives_what_its_fastai_twin_does():
    ours, twin = (
        SafeInterpretation.from_learner(learner(loss_func=loss)) for loss in (torch.nn.CrossEntropyLoss(), None)
    )
    assert np.array_equal(ours.confusion_matrix(), twin.confusion_matrix())
    assert [part.tolist() for part in ours[[1, 2]]] == [part.tolist() for part in twin[[1, 2]]]


def test_skipped_rows_are_in_no_result():
    def fussy(row):
        if row.name in (3, 40):
            raise fa.SkipItemException
        return draw(row)

    learn = learner(dblock=image_block(get_x=fussy))
    ours = SafeInterpretation.from_learner(learn, dl=learn.dls.test_dl(table(), with_labels=True, num_workers=1))
    kept = table().drop(index=[3, 40])
    stock = fa.ClassificationInterpretation.from_learner(learn, dl=learn.dls.test_dl(kept, with_labels=True))
    assert np.array_equal(ours.confusion_matrix(), stock.confusion_matrix()) and ours.losses[[3, 40]].isnan().all()
    _, indices, rows = ours.top_losses(items=True)
    assert indices.tolist() == list(rows.index) and sorted(rows.index) == list(kept.index)
    assert indices[:5].tolist() == list(stock.top_losses(5, items=True)[2].index)


class Numbers(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        return index


@pytest.mark.slow
def test_top_losses_across_blocks():
    values = torch.randperm(600_000, generator=torch.Generator().manual_seed(0)).float()[:, None]
    dl = SafeDL(
        Numbers(values),
        bs=100_000,
        num_workers=0,
        create_batch=lambda rows: (values[rows], 0 * values[rows]),
        retain=lambda batch, _: batch,
    )
    model = torch.nn.PReLU()
    interp = SafeInterpretation.from_learner(fa.Learner(fa.DataLoaders(dl, dl), model, loss_func=fa.L1LossFlat()))
    for largest in (True, False):
        assert interp.top_losses(50, largest)[1].tolist() == values[:, 0].topk(50, largest=largest).indices.tolist()
