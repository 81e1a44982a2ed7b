"""Saves in the background, frozen weights, and the size of a finished fit."""

import os
import signal
import threading
import time
import uuid
from pathlib import Path

import pytest
import torch
from fastai.vision import all as fa
from processes import Child, in_child
from resuming import Crash, interrupted, loop, saver
from torch.utils.data import TensorDataset

from fastai_memsafe import SafeDL
from fastai_memsafe.core.checkpoint import background, home, writer
from fastai_memsafe.core.checkpoint.folder import list_checkpoints
from fastai_memsafe.core.system.limits import MemoryLimits


@pytest.fixture
def writers(monkeypatch):
    """Every save counts as large and is slow. Gives the thread that wrote each one's state."""

    def put(place, write, usual=home.put):
        if place.name == "state.pt":
            threads.append(threading.current_thread())
        time.sleep(0.05)
        return usual(place, write)

    threads = []
    monkeypatch.setattr(writer, "LARGE", 0), monkeypatch.setattr(home, "put", put)
    return threads


@pytest.mark.slow
def test_a_background_save_holds_the_state_of_its_own_step(writers):
    interrupted("run", 7)
    assert len(writers) == 3 and threading.main_thread() not in writers and not any(one.is_alive() for one in writers)
    assert len(list_checkpoints(Path("run"))[-1].record()["steps"]) == 1
    assert loop("run")[:2] == (6, loop("unbroken")[1])


def test_without_spare_ram_a_save_stays_in_the_loop(writers):
    limits = MemoryLimits(limit=2**20)
    interrupted("run", 3)
    del limits
    assert writers == [threading.main_thread()]


def test_a_stop_and_a_fork_wait_for_the_background(writers):
    def after_step(steps=[]):  # noqa: B006
        steps.append(1)
        if len(steps) == 3:
            assert not list_checkpoints(Path("run")) and in_child(lambda: len(list_checkpoints(Path("run")))) == 1
        if len(steps) == 5:
            os.kill(os.getpid(), signal.SIGTERM)

    assert Child(loop, "run", each_step=after_step).wait() == -signal.SIGTERM
    assert [one.about["steps"] for one in list_checkpoints(Path("run"))] == [2, 4, 5]


def test_a_failure_in_the_background_is_reported(monkeypatch, tmp_path):
    def put(place, write, usual=home.put):
        if place.parent.name == "000002" and place.name == "state.pt":
            raise PermissionError("Access denied")
        return usual(place, write)

    monkeypatch.setattr(home, "put", put), monkeypatch.setenv("TMPDIR", str(tmp_path))
    with pytest.warns(UserWarning, match="batch 4 could not be saved.*Access denied.*000001"):
        interrupted(url := f"memory://{uuid.uuid4()}/run", 5)
    assert loop(url)[0] == 2


def test_a_copy_keeps_ties_and_values():
    weight = torch.randn(1024, 1024).bfloat16()
    copy = background.copied({"a": weight, "tied": weight.detach(), "turned": weight.T, "part": weight[1]})
    expected = weight.clone()
    weight.zero_()
    assert copy["a"] is copy["tied"] and copy["a"].equal(expected)
    assert copy["turned"].equal(expected.T) and copy["part"].equal(expected[1])


class Adapted(torch.nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(2, 2)
        self.body = torch.nn.Parameter(torch.randn(2**19), requires_grad=False)
        self.average = torch.nn.Parameter(torch.zeros(2), requires_grad=False)

    def forward(self, x):
        self.average.data += self.bias.data * float(os.environ["DRIFT"])
        return super().forward(x) * self.body[0] + self.average


def size_of(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


@pytest.mark.slow
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(("damaged", "drift"), [(0, 0), (1, 1)])
def test_frozen_weights_are_left_out_of_later_saves_and_outlast_damage(damaged, drift, monkeypatch):
    monkeypatch.setenv("DRIFT", str(drift))
    interrupted("run", 5, model=Adapted())
    stored = sorted(Path("run").glob("frozen-*"))
    interrupted("run", 7, model=Adapted())
    stored = [path for path in sorted(Path("run").glob("frozen-*")) if (path in stored) != drift]
    assert len(stored) == 2 and size_of("run/000003") < 0.05 * 2**21
    weights = torch.load(list_checkpoints(Path("run"))[-1].weights_file())["model"]
    assert weights["body"].equal(Adapted().body) and weights["average"].any() == drift
    stored[damaged].write_text("damaged")
    assert loop("next", Adapted(), resume="run")[:2] == (6, loop("unbroken", Adapted())[1])
    assert size_of("next") < 1.1 * 2**21


@pytest.mark.slow
def test_a_finished_fit_is_small_and_still_checked(monkeypatch):
    def fit():
        fa.set_seed(0)
        rows = TensorDataset(torch.randn(24, 512), torch.randn(24, 512))
        dls = fa.DataLoaders(*(SafeDL(rows, 4, num_workers=0) for _ in range(2)))
        learn = fa.Learner(dls, torch.nn.Sequential(torch.nn.Linear(512, 512)), scaled_loss)
        learn.fit(2, cbs=[saver(), watch := Crash()])
        learn.fit(1)  # It needs the optimizer's state.
        return len(watch.batches), watch.checked, learn.model[0].bias.tolist()

    def scaled_loss(output, target):
        return (output - target).square().mean() * float(os.getenv("SCALE", 1))

    steps, _, bias = in_child(fit)
    assert steps == 12 and size_of("models") < 4.5 * 4 * 512 * 513
    assert in_child(fit) == (0, 1, bias)
    monkeypatch.setenv("SCALE", "2")
    assert in_child(fit)[0] == 12
