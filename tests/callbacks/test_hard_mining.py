"""`HardMiningCallback`, and weights in a fit that is killed."""

import pickle

import numpy as np
import pytest
import torch
from fastai.vision.all import Callback, CrossEntropyLossFlat, DataLoaders, Learner, MixUp, MSELossFlat, TfmdDL
from resuming import Strike, assert_resumes_exactly, learner, outcome, saver
from scipy.stats import chisquare

from fastai_memsafe import HardMiningCallback, SafeDL

N = 10


class Seen(Callback):
    def before_fit(self):
        self.epochs = []

    def before_train(self):
        self.epochs.append([])

    def after_loss(self):
        if self.training:
            self.epochs[-1] += self.x.flatten().long().tolist()


def fixed_losses(loss=None, loader=SafeDL, cbs=(), **kwargs):
    """A model that predicts 0 and does not learn, so that the loss of row i is i."""
    rows = [(torch.tensor([float(i)]), torch.full((2,), i**0.5)) for i in range(N)]
    model = torch.nn.Linear(1, 2)
    model.weight.data.zero_(), model.bias.data.zero_()
    if loader is SafeDL:
        kwargs = {"seed": 0, "shuffle": True, **kwargs}
    dls = DataLoaders(loader(rows, num_workers=0, **kwargs), loader(rows, num_workers=0))
    learn = Learner(dls, model, loss_func=loss or MSELossFlat(), cbs=[Seen(), *cbs], lr=0, wd=0)
    learn.remove_cb(learn.progress)
    learn.logger = lambda row: None
    return learn


@pytest.mark.parametrize("share", [0, 0.3, 1])
@pytest.mark.parametrize("loss", [MSELossFlat, torch.nn.MSELoss])
def test_draws_follow_the_losses_and_the_uniform_share(share, loss):
    learn = fixed_losses(loss(), bs=1000, epoch_size=3000)
    learn.fit(2, cbs=HardMiningCallback(share))
    counts, chances = np.bincount(learn.seen.epochs[1]), share / N + (1 - share) * np.arange(N) / sum(range(N))
    assert not counts[chances == 0].any()
    assert chisquare(counts[chances > 0], 3000 * chances[chances > 0]).pvalue > 1e-3


def test_unseen_rows_come_first_also_in_the_next_fit():
    learn = fixed_losses(bs=2, epoch_size=4, cbs=[HardMiningCallback()])
    learn.fit(2)
    first = [row for epoch in learn.seen.epochs for row in epoch]
    learn.fit(1)
    assert sorted(first + learn.seen.epochs[0][:2]) == list(range(N))


def test_a_weight_of_zero_is_never_drawn_and_the_loader_is_left_as_it_was():
    learn = fixed_losses(bs=100, epoch_size=300, weights=np.arange(N) % 2)
    learn.fit(2, cbs=HardMiningCallback())
    assert {row for epoch in learn.seen.epochs for row in epoch} == {1, 3, 5, 7, 9}
    learn = fixed_losses(bs=5)
    learn.fit(2, cbs=HardMiningCallback(0))
    learn.fit(1)
    assert sorted(learn.seen.epochs[0]) == list(range(N))


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"loss": lambda pred, y: (pred - y).mean()}, "<lambda> cannot give it"),
        ({"loss": lambda pred, y, reduction=None: (pred - y).mean()}, r"gives the shape \(\) for 10 rows"),
        ({"loss": lambda pred, y, reduction=None: (pred - y).mean(1 if reduction else (0, 1))}, "row 9 is -3"),
        ({"cbs": [MixUp()]}, "MixUp mixes the rows"),
        ({"loader": TfmdDL}, "trains on a TfmdDL"),
        ({"get_idxs": lambda: [0]}, "get_idxs"),
    ],
)
def test_it_refuses_by_name_where_it_cannot_work(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fixed_losses(**arguments).fit(1, cbs=HardMiningCallback())


def test_a_bad_share_is_refused_and_a_pickle_holds_no_losses():
    with pytest.raises(ValueError, match="uniform_share"):
        HardMiningCallback(30)
    mining = HardMiningCallback()
    fixed_losses().fit(1, cbs=mining)
    assert mining.state_dict()["losses"].tolist() == pytest.approx(range(N))
    assert pickle.loads(pickle.dumps(mining)).state_dict()["losses"] is None


class Reweigh(Callback):
    def after_batch(self):
        if self.training and self.iter == 0:
            self.dls.train.set_weights(np.random.rand(120) ** 4)


@pytest.mark.slow
@pytest.mark.parametrize("choose", [HardMiningCallback, Reweigh])
def test_a_killed_fit_draws_the_same_rows(choose):
    def script(strike, workers=0):
        learn = learner(seed=0, workers=workers, loss_func=CrossEntropyLossFlat())
        learn.fit(4, cbs=[choose(), saver(), strike])
        return outcome(learn)

    strikes = Strike("after_step", 9), Strike("after_step", 9)
    assert_resumes_exactly(script, *strikes, at=(2, 4), steps=8, again={"workers": 2})
