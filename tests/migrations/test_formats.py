"""Files that earlier releases wrote must open whole. Never regenerate one: add a file for each new version."""

import pickle
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sample_runs
import torch
from fastai.vision import all as fa
from places import FORMATS
from processes import Child
from released_runs import fine_tune, fit_on_a_file_with_empty_cells, fit_with_callbacks, table_learner

import fastai_memsafe
from fastai_memsafe import (
    HardMiningCallback,
    PeriodicSaveCallback,
    RandomSamplerWithEpochSize,
    SafeDL,
    SafeRandomSplitter,
    SharedFrame,
    SharedList,
)
from fastai_memsafe.core.migrations.pickles import MOVED
from fastai_memsafe.core.storage.digests import column_digests


def stored_table():
    return pd.DataFrame(
        {
            "word": pd.Series(["cat", None, "é"], dtype=object),
            "count": np.array([1, 2, 3], np.int16),
            "gaps": pd.array([1, None, 3], dtype="Int64"),
            "kind": pd.Categorical([7, 5, 7]),
            "when": pd.to_datetime(["2017-03-08", None, "2020-01-01"]).as_unit("us"),
            "file": [Path("a/b.png")] * 3,
            "tags": [["a"], [], ["b", "c"]],
            "anything": [{"a": 1}, (2.5,), None],
        },
        index=[10, 5, 7],
    )


def test_store_version_1():
    pd.testing.assert_frame_equal(SharedFrame.open(FORMATS / "frame-v1.frame").to_pandas(), stored_table())
    pd.testing.assert_frame_equal(pickle.loads((FORMATS / "frame-v1.pkl").read_bytes()).to_pandas(), stored_table())
    assert list(SharedList.open(FORMATS / "list-v1.frame")) == [Path("a.png"), Path("b.png")]


def test_store_version_2():
    frame = SharedFrame.open(FORMATS / "frame-v2.frame")
    pd.testing.assert_frame_equal(frame.to_pandas(), stored_table())
    # Checkpoints keep these digests, so the same values must give them for ever.
    kept, fresh = column_digests(frame), column_digests(SharedFrame(stored_table()))
    assert all(kept[label] == fresh[label] for label in kept if not kept[label].is_pickled)
    assert [vector.dtype for vector in SharedFrame.open(FORMATS / "vectors-v2.frame")["e"]] == [np.float32] * 2


def test_checkpoint_version_1(capsys):
    shutil.copytree(FORMATS / "checkpoint-v1", "models/checkpoint")
    learn = table_learner()
    learn.fit_one_cycle(2, 0.1, cbs=[PeriodicSaveCallback(resume=True), steps := Steps()])
    assert "Resuming at epoch 1, batch 2," in capsys.readouterr().out and steps.count == 2
    assert learn.model.weight.flatten().tolist() == pytest.approx([-0.138199, 0.342, -0.8804, -0.731714], abs=1e-5)


@pytest.mark.filterwarnings("ignore:.*pickle")
def test_export_version_1():
    label, _, scores = fa.load_learner(FORMATS / "export-v1.pkl").predict(pd.Series({"x": 0.9}))
    assert (label, scores[0].item()) == ("high", pytest.approx(0.723543, abs=1e-5))


def test_seeds_keep_their_meaning():
    assert list(RandomSamplerWithEpochSize(range(10), 5, seed=0)) == [5, 7, 8, 2, 9]
    assert list(RandomSamplerWithEpochSize(range(10**9), 3, seed=0)) == [523941553, 621333118, 53046118]
    assert list(SafeRandomSplitter(0.0005, seed=0)(range(6000))[1]) == [5651, 3139, 4331]


class Steps(fa.Callback):
    count = 0

    def identity(self):
        return {}

    def after_step(self):
        self.count += 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("version", [1, 2, 3])
def test_an_unfinished_fine_tune(version, capsys):
    shutil.copytree(FORMATS / f"fine-tune-v{version}", "models/checkpoint")
    steps = Steps()
    assert fine_tune(steps) == pytest.approx([0.354784, 0.233491, -0.431175, 0.510658], abs=1e-5)
    repeated = 4 if version == 3 else 0  # The last steps of the finished first half
    assert "Resuming at epoch 1, batch 2," in capsys.readouterr().out and steps.count == 6 + repeated


@pytest.mark.filterwarnings("error::UserWarning")
def test_an_unfinished_fit_with_callbacks_of_version_2():
    shutil.copytree(FORMATS / "callbacks-v2", "models/checkpoint")
    assert (
        fit_with_callbacks(steps := Steps()) == pytest.approx([0.369834, 0.188647, -0.446289, 0.556133], abs=1e-5)
        and steps.count == 3
    )


def test_another_run_than_one_of_version_2_is_refused():
    shutil.copytree(FORMATS / "callbacks-v2", "models/checkpoint")
    child = Child(lambda: table_learner().fit(2, cbs=PeriodicSaveCallback(resume=True)))
    assert child.wait() == 1 and "epochs: was 3, is now 2" in child.value


@pytest.mark.filterwarnings("ignore:.*pickle")
def test_an_export_with_both_callbacks_of_version_1():
    learn = fa.load_learner(FORMATS / "export-with-callbacks-v1.pkl")
    assert learn.predict(pd.Series({"x": 0.9}))[2].tolist() == pytest.approx([0.7919, 0.2081], abs=1e-4)
    learn.dls = table_learner().dls
    learn.fit(1)
    assert list(Path("models/checkpoint").glob("*/model.pth")) and len(pd.read_csv("ram.csv", comment="#"))


@pytest.mark.filterwarnings("ignore:.*pickle")
def test_a_text_export_of_version_1():
    label, _, scores = fa.load_learner(FORMATS / "export-text-v1.pkl").predict("a b b")
    assert (label, scores[0].item()) == ("p", pytest.approx(0.5058, abs=1e-4))


def test_pickled_objects_of_version_1():
    things = pickle.loads((FORMATS / "objects-v1.pkl").read_bytes())
    assert {name: list(things[name]) for name in ("list", "span", "shuffled", "listed", "nested", "sampler")} == {
        "list": ["b", "c"],
        "span": [2, 5, 8],
        "shuffled": [1887, 2579, 2707, 7858, 5424],
        "listed": [4, 1],
        "nested": [0, 8],
        "sampler": [19, 39, 25, 35, 31, 11],
    }
    assert things["permutation"](np.arange(3)).tolist() == [2581, 7956, 1590]
    assert list(things["random splitter"](range(10))[1]) == [1, 0, 3]
    assert list(things["column splitter"](pd.DataFrame({"fold": [0, 1, 2, 1]}))[1]) == [1, 3]
    assert [batch.tolist() for batch in things["loader"]] == [[14, 7, 9, 3], [18, 16, 17, 6]]
    assert [batch.tolist() for batch in things["image loaders"].train] == [[2, 4, 7, 0], [6, 5, 3, 1]]
    assert type(things["worker error"]) is fastai_memsafe.WorkerError
    assert type(things["limit error"]) is fastai_memsafe.RAMLimitError
    with things["monitor"] as monitor:
        pass
    assert len(monitor.history) > 0


def test_states_of_version_1():
    things = pickle.loads((FORMATS / "objects-v1.pkl").read_bytes())
    sampler, loader = RandomSamplerWithEpochSize(range(50), 6), SafeDL(list(range(20)), 4, True, 0, epoch_size=8)
    sampler.load_state_dict(things["sampler state"])
    loader.load_state_dict(things["loader state"])
    assert list(sampler) == [19, 39, 25, 35, 31, 11]
    assert [batch.tolist() for batch in loader] == [[14, 7, 9, 3], [18, 16, 17, 6]]


def test_an_unfinished_plain_loop_of_version_1():
    shutil.copytree(FORMATS / "plain-loop-v1", "run")
    taken, weights = sample_runs.plain_loop(crashes=[])
    assert taken == [5, 6, 7, 8] and weights == pytest.approx([-0.454205, -0.158209, -0.13307, 0.017144], abs=1e-5)


def test_an_unfinished_plain_loop_with_adam_and_a_sampler(capsys):
    shutil.copytree(FORMATS / "adam-loop-v2", "run")
    assert sample_runs.loop_with_adam(crashes=[]) == pytest.approx(
        [-0.132192, 0.253117, -0.453649, -0.393838], abs=1e-5
    )
    assert capsys.readouterr().out.startswith("Resuming at epoch 1, batch 1,")


@pytest.mark.parametrize(
    "name, build, passes",
    [
        ("changed weights", sample_runs.weighted_loader, [[[1, 3, 4]], [[8, 6, 7], [9, 8, 11]]]),
        ("sampler", sample_runs.sampled_loader, [[[3, 4, 0]], [[2, 5, 1], [0, 4, 3]]]),
    ],
)
def test_loader_states_of_version_2(name, build, passes):
    dl = build(seed=1)  # The states are those of seed 0.
    dl.load_state_dict(torch.load(FORMATS / "states-v2.pt", weights_only=True)[name])
    assert sample_runs.two_passes(dl) == passes


@pytest.mark.parametrize(
    "name, passes",
    [
        ("weighted_loader", [[[9, 8, 11]], [[11, 11, 6], [10, 10, 10]]]),
        ("sampled_loader", [[[3, 4, 0]], [[2, 5, 1], [0, 4, 3]]]),
        ("torch_loader", [[[5, 1], [3, 4]], [[2, 3], [1, 5], [4, 0]]]),
        ("stream_loader", [[[2, 3], [4, 5], [6]], [[0, 1], [2, 3], [4, 5], [6]]]),
    ],
)
def test_loader_states_of_version_3(name, passes):
    dl = getattr(sample_runs, name)(seed=1)  # The states are those of seed 0, after one batch of the second pass.
    dl.load_state_dict(torch.load(FORMATS / "states-v3.pt", weights_only=True)[name])
    assert sample_runs.two_passes(dl) == passes


def test_a_hard_mining_state_of_version_1():
    states = torch.load(FORMATS / "states-v2.pt", weights_only=True)
    learn = sample_runs.mining_learner(miner := HardMiningCallback())
    miner.load_state_dict(states["mining"])
    learn.dls.train.load_state_dict(states["mined loader"])
    learn.fit(2, cbs=(rows := sample_runs.Rows()))
    assert rows.seen == [[7, 4, 1, 4], [1, 4, 3, 6], [4, 4, 10, 6], [0, 0, 6, 11], [9, 8, 6, 8]]


@pytest.mark.filterwarnings("ignore:.*pickle")
@pytest.mark.parametrize("version, score", [(2, 0.31123), (3, 0.8275)])
def test_an_export_with_all_callbacks(version, score):
    learn = fa.load_learner(FORMATS / f"export-v{version}.pkl")
    assert learn.predict(pd.Series({"x": 0.9}))[2][0].item() == pytest.approx(score, abs=1e-4)
    learn.dls = table_learner().dls
    learn.fit(1)
    assert learn.hard_mining.uniform_share == 0.5 and not learn.hard_mining.state_dict()["losses"].isnan().any()


def test_pickled_loaders_of_version_2():
    things = pickle.loads((FORMATS / "loaders-v2.pkl").read_bytes())
    assert {name: [batch.tolist() for batch in getattr(dl, "loaders", [dl])[0]] for name, dl in things.items()} == {
        "weighted loader": [[7, 4, 5], [8, 7, 11]],
        "image loaders": [[5, 7, 2, 0], [3, 1, 6, 4]],
        "text loaders": [[0, 1], [2, 3]],
        "a rank's loader": [[2, 4, 7, 0], [6, 5, 3, 1]],
    }


def test_every_path_that_a_pickle_can_name_opens():
    for old, new in MOVED.items():
        assert import_module(f"fastai_memsafe.{old}") is import_module(f"fastai_memsafe.{new}")


def test_an_unfinished_fit_on_a_file_whose_empty_cells_were_text(capsys):
    shutil.copytree(FORMATS / "empty-cells-v2", "models/checkpoint")
    assert fit_on_a_file_with_empty_cells(steps := Steps()) == pytest.approx(
        [0.119636, 0.597946, -1.134227, -0.986126], abs=1e-5
    )
    assert "Resuming at" in capsys.readouterr().out and steps.count == 3
