"""What earlier releases pickled with fastai 1 must open whole. Never regenerate a sample."""

import pickle
from pathlib import Path

import pytest
from fastai.vision import load_learner
from v1_doodles import label_lists, quiet, table

from fastai_memsafe import v1

FORMATS = Path(__file__).parent / "formats"
pytestmark = quiet


def test_an_export_with_both_callbacks_of_version_1(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    learn = load_learner(FORMATS, "export-v1.pkl")
    scores = learn.predict(label_lists().valid.x[0])[2]
    assert scores.tolist() == pytest.approx([0.0536, 0.4987, 0.3188, 0.1289], abs=1e-4)
    assert type(learn.callbacks[0]) is v1.RAMTrackerCallback and learn.callback_fns[1].func is v1.PeriodicSaveCallback


def test_pickled_objects_of_version_1():
    things = pickle.loads((FORMATS / "objects-v1.pkl").read_bytes())
    assert list(things["sampler"]) == [19, 39, 25, 35, 31, 11]
    assert [things["items"][i] for i in range(5)] == table(5)["score"].tolist()
