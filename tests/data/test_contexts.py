"""A loader is told who reads it, and what for."""

import threading

import numpy as np
import pytest
import torch
from fastai.basics import Callback, DataLoaders, Learner
from fastai.callback import schedule  # noqa: F401  It adds `lr_find`.

from fastai_memsafe import SafeDL

PAIRS = [(torch.tensor([float(i)]), torch.zeros(1)) for i in range(40)]


def learner(dls):
    return Learner(dls, torch.nn.Linear(1, 1), torch.nn.MSELoss(), lr=0)


class Rows(Callback):
    def __init__(self):
        self.seen = {True: [], False: []}

    def before_batch(self):
        self.seen[self.training] += self.x.flatten().int().tolist()


def test_only_training_and_validation_use_up_an_epoch():
    def fitted(look):
        learn = learner(DataLoaders.from_dsets(PAIRS, PAIRS, bs=4, dl_type=SafeDL, seed=0, epoch_size=8, num_workers=0))
        look(learn)
        learn.fit(2, cbs=(rows := Rows()))
        return rows.seen

    def look(learn):
        learn.lr_find(num_it=5, show_plot=False, suggest_funcs=None)
        learn.dls.one_batch()
        learn.validate(ds_idx=0, cbs=(surveyed := Rows()))
        assert sorted(surveyed.seen[False]) == list(range(40))

    assert fitted(look) == fitted(lambda learn: None)


def test_validating_changes_no_setting():
    valid = SafeDL(PAIRS, 4, num_workers=0, epoch_size=8)
    settings = valid.settings()
    learner(DataLoaders(SafeDL(PAIRS, 4, num_workers=0))).validate(dl=valid, cbs=(rows := Rows()))
    assert rows.seen[False] == list(range(40)) and valid.settings() == settings and len(valid) == 2


def test_a_learner_in_another_thread_has_its_own_context():
    dl, lengths = SafeDL(PAIRS, 4, num_workers=0, val_epoch_size=8), []

    def ask_elsewhere(callback):
        thread = threading.Thread(target=lambda: lengths.append(len(dl)))
        thread.start()
        thread.join()
        lengths.append(len(dl))

    learner(DataLoaders(SafeDL(PAIRS, 4, num_workers=0))).validate(dl=dl, cbs=Callback(before_validate=ask_elsewhere))
    assert lengths == [10, 2]


@pytest.mark.parametrize(
    "choice", [{"weights": np.arange(40)}, {"balance_by": np.arange(40) % 2}, {"sampler": range(39, 9, -1)}]
)
def test_from_dsets_validates_on_a_set_that_the_choice_does_not_fit(choice):
    shuffle = "sampler" not in choice, False
    choice = {name: (value, value) for name, value in choice.items()}
    dls = DataLoaders.from_dsets(PAIRS, PAIRS[:6], bs=4, dl_type=SafeDL, num_workers=0, shuffle=shuffle, **choice)
    assert torch.cat([x for x, _ in dls.valid]).flatten().tolist() == list(range(6))


def test_weights_that_fit_no_loader_are_refused():
    with pytest.raises(ValueError, match="weights has 3 entries"):
        DataLoaders.from_dsets(PAIRS, PAIRS, dl_type=SafeDL, shuffle=False, drop_last=False, weights=np.ones(3))
    with pytest.raises(ValueError, match="weights has 3 entries"):
        list(SafeDL(PAIRS, drop_last=False, weights=np.ones(3), num_workers=0))
