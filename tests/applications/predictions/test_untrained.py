"""Learners whose fits were left for the next run, in an ensemble."""

import pytest
from doodles import image_block, small_cnn, table
from fastai.vision import all as fa

from fastai_memsafe import PeriodicSaveCallback, safe_dataloaders, write_preds


def fold(name):
    fa.set_seed(0)
    return fa.Learner(safe_dataloaders(image_block(), table(20), bs=8, num_workers=0), small_cnn(), path=name)


def fit(learn, is_late):
    learn.fit(1, cbs=PeriodicSaveCallback(resume=True, stop_after_minutes=1e-6 if is_late else None))
    return learn


def test_a_learner_whose_fit_never_began_is_refused_until_it_has_other_weights():
    first = fit(fit(fold("first"), is_late=False), is_late=True)  # Its second fit is missing, but it has been trained.
    loaded, late = fit(fold("first"), is_late=True), fit(fit(fold("late"), is_late=True), is_late=True)
    dl = first.dls.test_dl(table(4))
    late.get_preds(dl=dl)
    write_preds([first, loaded], dl, "out.csv")
    with pytest.raises(ValueError, match="before the fit of learner 2 began"):
        write_preds([first, loaded, late], dl, "out.csv")
    late.load(first.save("trained").absolute().with_suffix(""), with_opt=False)
    write_preds([first, loaded, late], dl, "out.csv")
